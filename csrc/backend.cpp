// One back end. The build compiles this file once per instruction set, naming it in KVDELTA_ISA.
#include <atomic>
#include <cstring>
#include <new>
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
#include "rans.h"
#include "words.h"
#include "streams.h"
#include "layer.h"
#include "checksum.h"

}  // namespace

const Backend backend = {quantize_weights, rms, prepare, multiply, attend, code, checksum};

}  // namespace kvdelta::KVDELTA_ISA
