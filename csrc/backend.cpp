// One back end. The build compiles this file once per instruction set, naming it in KVDELTA_ISA.
#include <atomic>
#include <cstring>
#include <new>
#include <optional>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "api.h"

namespace kvdelta::KVDELTA_ISA {
namespace {  // Internal linkage keeps the linker from sharing one instruction set's code with another.

#include "simd.h"
#include "tasks.h"
#include "rows.h"
#include "tiles.h"
#include "product.h"
#include "attention.h"
#include "codes.h"
#include "rans.h"
#include "elements.h"
#include "search.h"
#include "streams.h"
#include "layer.h"
#include "ggml.h"
#include "chunks.h"
#include "checksum.h"
#include "fast/layout.h"
#include "fast/scales.h"
#include "fast/tiles.h"
#if defined(__AVX512BW__)
#include "fast/reader_avx512.h"
#include "fast/writer_x86.h"
#elif defined(__AVX2__)
#include "fast/reader_avx2.h"
#include "fast/writer_x86.h"
#else
#include "fast/reader.h"
#include "fast/writer.h"
#endif
#include "fast/parts.h"
#include "fast/layers.h"
#include "scan/numbers.h"
#include "scan/tokens.h"

}  // namespace

const Backend backend = {quantize_weights, rms, prepare, multiply, attend, attend_codes, code, checksum, pack, unpack, pack_layers, unpack_layers, scan};

}  // namespace kvdelta::KVDELTA_ISA
