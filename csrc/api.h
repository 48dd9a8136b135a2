// The interface between the Python bindings (module.cpp) and the CPU back ends (backend.cpp): plain structs and a table
// of functions. kvdelta/kernels/reference specifies every result, bit for bit.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace kvdelta {

using Index = std::ptrdiff_t;

constexpr Index kBlock = 32;       // Channels coded together, and inputs summed together in a product.
constexpr Index kPanel = 16;       // Outputs packed together.
constexpr Index kPanelBytes = 576; // One panel of one block: 64 bytes of offsets, then 512 weights.
constexpr int kTables = 4;         // Coder tables per octave of scale.
constexpr int kSlotBits = 15;
constexpr int kCells = 254;        // Symbol kCells is the escape.
constexpr Index kMaxLanes = 1024;

template <class T>
struct Rows {
  T* data;
  Index rows, width, stride;
  T* operator[](Index row) const { return data + row * stride; }
};

// Packed int8 weights. `inputs` and `outputs` are multiples of kBlock.
struct Weights {
  const int8_t* packed;
  const float* scale;
  const int32_t* offset;  // -128 times the sum of each output's weights.
  Index inputs, outputs;
};

struct Preparation {
  Rows<const float> x;
  Rows<int8_t> whole;  // If it has twice the rows of `x`, the second half gets the rounding errors, in 64ths.
  float* scale;
  const float *centre, *gain;
  Index hadamard;
  bool normalise;
  float epsilon;
};

struct Product {
  Rows<const int8_t> whole;
  const float* scale;
  Rows<float> out;
  Weights weights;
  const float* bias;
  bool gated, accumulate;
};

struct Attention {
  Rows<const float> queries, cos, sin;
  const float *keys, *values;  // [kv_heads, length, head_dim]
  const float *key_centre, *key_gain, *query_gain;
  Rows<float> out;
  Index kv_heads, length, head_dim, hadamard, sinks, window;
};

// The floating-point format of an element: its size in bytes, and the bits in its exponent.
struct Format {
  int bytes, exponent;
};

// The elements of one layer's keys or values, as [heads, tokens, width]. Strides are in bytes.
struct Elements {
  uint8_t* data;
  Index heads, width, head_stride, token_stride;
};

struct Summand {
  Elements elements;
  Index bytes, rows, position;
};

// The coder's tables, in the forms that search.h reads.
struct SearchTables {
  // The middle symbols, laid out for a binary search in registers. Entries are first slots.
  static constexpr int kDepth = 6, kFirst = kCells / 2 - (1 << (kDepth - 1));  // It covers 2^kDepth symbols from kFirst.
  // [depth, table << depth | the results of the comparisons so far]: the entry to compare with next.
  alignas(64) uint16_t middles[kDepth][kTables << (kDepth - 1)];
  alignas(64) uint16_t lowest[32], beyond[32];  // By table: the entries of symbol kFirst, and of the first one past the range.

  // [table, slot >> kBucketBits]: a guess at a slot's symbol, which is that of the bucket's middle slot. Bits 0 to 11 are the
  // low bits of its first slot, bits 12 to 19 the symbol, and the rest how many slots it has, or 0 if it must not be guessed.
  static constexpr int kBucketBits = 4;
  uint32_t guesses[kTables << (kSlotBits - kBucketBits)];
};

struct Layer {
  Index blocks, history;
  const int32_t *channels, *rotation;
  const int32_t *level_weights, *level_bias;
  const float* residual_gain;
  Weights regression;  // It has zero outputs if the layer uses no regression.
  const int32_t* cumulative;
  const uint8_t* symbols;
  const int32_t* ranges;  // Laid out as `cumulative`: each symbol's first slot, and from bit 16 how many it has.
  const SearchTables* search;
};

enum class Mode { observe, encode, decode, emit };

// ggml's numbers for its types. With `none`, elements are plain floats in the chunk's `format`.
enum class GgmlType { none = -1, f16 = 1, q4_0 = 2, q8_0 = 8, bf16 = 30 };

// Returns the bytes that 32 channels take in this type, or 0 if the type is not one of these.
[[gnu::always_inline]] constexpr Index block_bytes(GgmlType type) {
  return type == GgmlType::q8_0 ? 34 : type == GgmlType::q4_0 ? 18 : type == GgmlType::f16 || type == GgmlType::bf16 ? 64 : 0;
}

struct GgmlPart {
  GgmlType type = GgmlType::none;
  Index turn = 1;  // The size of the Hadamard matrix that its rows were multiplied by.
};

// One layer of one chunk. Row 0 of every array is the chunk's first token.
struct Chunk {
  Mode mode;
  Format format;
  Index tokens, lanes;
  Elements keys, values;
  Rows<const float> mean, cos, sin;
  const float *spread, *unit;
  Rows<const int32_t> history;
  Rows<int32_t> levels;
  Rows<float> residual;  // Its data is null if it is not wanted.
  bool absorb;  // `residual` is `mean`, and the residual is added to it.
  // Decoding reads `size` bytes. Encoding fills the buffer from its end, and then sets `stream` and `size` to the part
  // that it used.
  uint8_t* stream;
  Index size;
  bool intact;
  GgmlPart ggml[2] = {};     // The types of the keys and the values. If they are set, `width` counts channels.
  bool interleaved = false;  // With ggml's types: a head of keys is stored with its two halves interleaved.
};

constexpr int kFastSlotBits = 10;
constexpr int kSteps = 32;  // A symbol of a `fast` stream is `kSteps * sign + step`, and the last symbol is the escape.
constexpr int kShapes = 5;  // Each has a table for even expected levels, and one for odd.

// The tables of `fast` streams, in three forms.
struct FastTables {
  // [shape, parity, symbol]: its first slot, and from bit 16 how many it has. One that has none gets the escape's entry,
  // which is negative.
  int32_t by_symbol[kShapes][2 * 2 * kSteps];
  // [shape, parity, slot]: bits 10 to 15 are the symbol that owns the slot, and the bits below are how many slots that
  // symbol has. From bit 16 comes the slot's index among them.
  int32_t by_slot[kShapes][2 << kFastSlotBits];
  // For a search in registers, which hold 8 tables: [table / 8, symbol % 16, symbol / 16, table % 8], where a table is
  // 2 * shape + parity. An entry is the symbol's first slot, above the symbol's own 6 bits.
  alignas(64) uint16_t starts[2][16][4 * 8];
};

// A part and its `fast` stream. Packing is given `raw_size()` bytes, and leaves in `size` how many it used.
struct Part {
  Elements elements;
  Index rows;
  Format format;
  uint8_t* stream;
  Index size;

  // Always inlined, so that the linker cannot share one instruction set's copy with another.
  [[gnu::always_inline]] Index count() const { return elements.heads * rows * elements.width; }
  [[gnu::always_inline]] Index raw_size() const { return 1 + count() * format.bytes; }
  [[gnu::always_inline]] uint8_t* row(Index head, Index r) const { return elements.data + head * elements.head_stride + r * elements.token_stride; }
};

// One layer of one chunk, and its stream. Packing is given `raw_size()` bytes, and leaves in `size` how many it used.
struct PackedLayer {
  static constexpr Index kOpening = 4;  // The size of the keys' stream.

  Part parts[2];   // Keys and values.
  Index position;  // The position of the parts' first row.
  uint32_t* sums;  // The two sums of each part's checksum, which start at zero.
  uint8_t* stream;
  Index size;

  [[gnu::always_inline]] Index raw_size() const { return kOpening + parts[0].raw_size() + parts[1].raw_size(); }
};

constexpr Index kPlanes = 6;
constexpr Index kCodeSpan = 48;  // Tokens whose keys are rebuilt together: whole tiles and vectors on every back end.

// Plane p has a bit for each of the first `counts[p]` components.
struct Planes {
  Index counts[kPlanes];

  [[gnu::always_inline]] Index bytes() const { return (counts[0] + counts[1] + counts[2] + counts[3] + counts[4] + counts[5]) / 8; }
};

// The `CodeModel` of kvdelta/kernels/codes.py.
struct CodeModel {
  Planes keys, values;
  Index channels, heads, value_dim, pairs;
  Weights weights;
  const float* frequencies;
  const float* turns;  // For each position up to kCodeSpan: RoPE's cosines, and then its sines.
  const float *centre, *unit;
  const int32_t* places;

  [[gnu::always_inline]] Index row_bytes() const { return keys.bytes() + values.bytes() + 2; }
};

// The chunks are cut into `runs`, each of which has results of its own.
struct CodeAttention {
  const CodeModel& model;
  const uint8_t* const* streams;
  const Index* bounds;
  Index chunks, runs, per_head;
  const float* queries;
  float *top, *total, *sums;
};

#include "scan/api.h"

struct Backend {
  void (*quantize)(Rows<const float> x, const float* gain, Index hadamard, Rows<int8_t> out, float* scale, int threads);
  void (*rms)(Rows<const float> x, float epsilon, float* out, int threads);
  void (*prepare)(const Preparation&, int threads);
  void (*multiply)(const Product&, int threads);
  void (*attend)(const Attention&, int threads);
  void (*attend_codes)(const CodeAttention&, int threads);
  void (*code)(const Layer&, Chunk* chunks, Index count, int threads);
  void (*checksum)(const Summand* parts, Index count, const Index* bounds, Index runs, uint32_t* sums, int threads);
  void (*pack)(const FastTables&, Part* parts, Index count, int threads);
  bool (*unpack)(const FastTables&, const Part* parts, Index count, int threads);
  void (*pack_layers)(const FastTables&, PackedLayer* layers, Index count, int threads);
  bool (*unpack_layers)(const FastTables&, PackedLayer* layers, Index count, int threads);
  bool (*scan)(const Scan&);
};

namespace portable { extern const Backend backend; }
namespace avx2 { extern const Backend backend; }
namespace avxvnni { extern const Backend backend; }
namespace avx512bw { extern const Backend backend; }
namespace avx512 { extern const Backend backend; }
namespace neon { extern const Backend backend; }

// Sets how many OpenMP threads the calling thread uses. Unlike torch.set_num_threads, it affects no other thread.
void limit_threads(int threads);

// Returns once another thread has raised `count` to `least`.
void wait_for(const std::atomic<Index>& count, Index least);

// Calls `work(context)` once on each of up to `threads` threads. Throws std::bad_alloc if any of them did.
void on_threads(int threads, void (*work)(void*, int thread), void* context);

}  // namespace kvdelta
