// The innermost loops of matrix products, for each instruction set: exact integer products of kTile rows with a few
// columns. The int8 activations are stored with 128 added, because x86 multiplies unsigned bytes by signed ones.

constexpr int kTile = kWidth > 8 ? 12 : 6;
constexpr Index kColumns = 2 * kWidth;
constexpr Index kTileBytes = kTile * kBlock;  // One block of a tile's activations.

using Tile = I[kTile][2];
using PanelSums = I[kTile][kHalf];

// How far the weights of a tile's second vector of outputs are from its first's: a panel on, or in the same panel.
INLINE Index second_half(Index blocks) { return kWidth == kPanel ? blocks * kPanelBytes : 4 * kWidth; }

#if defined(__AVX512VNNI__)
#define VNNI ""
#elif defined(__AVXVNNI__)
#define VNNI "%{vex%} "  // Without it, the assembler writes the AVX-512 form of the same instruction.
#endif

#ifdef __AVX2__

// Assembly, because compilers reorder the chains of additions and then spill their accumulators.
#define MULTIPLY_ADD(multiply, add, sum, a, b)                                                    \
  do {                                                                                            \
    I product;                                                                                    \
    asm volatile(multiply " %3, %2, %1\n\t" add " %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b)); \
  } while (0)

#ifdef VNNI

// Calls `take(row, half, sums)` with the products of `blocks` blocks with the kColumns outputs from `column`.
template <class Take>
INLINE void tile_product(const uint8_t* a, const Weights& weights, Index column, Index blocks, Take take) {
  const int8_t *w0 = weights.packed + column / kPanel * blocks * kPanelBytes + 64, *w1 = w0 + second_half(blocks);
  Tile sum;
  UNROLL for (int r = 0; r < kTile; ++r)
    UNROLL for (int h = 0; h < 2; ++h) sum[r][h] = load(weights.offset + column + kWidth * h);
  for (Index b = 0; b < blocks; ++b, a += kTileBytes, w0 += kPanelBytes, w1 += kPanelBytes)
    UNROLL for (int k = 0; k < 8; ++k) {
      const I left = load_as<I>(w0 + 64 * k), right = load_as<I>(w1 + 64 * k);
      UNROLL for (int r = 0; r < kTile; ++r) {
        const I x = splat(load_as<int32_t>(a + r * kBlock + 4 * k));
        asm volatile(VNNI "vpdpbusd %3, %2, %0\n\t" VNNI "vpdpbusd %4, %2, %1" : "+v"(sum[r][0]), "+v"(sum[r][1]) : "v"(x), "v"(left), "v"(right));
      }
    }
  UNROLL for (int r = 0; r < kTile; ++r) take(r, 0, sum[r][0]), take(r, 1, sum[r][1]);
}

#else

// Calls `take(row, half, sums)` with the products over one block. The second half's weights are `apart` from the first's.
//
// Each 16-bit lane sums 16 products before it is widened, which halves the multiplications of the usual scheme.
// It may wrap on the way, but the result fits: the quantisers keep the length of those 16 activations within 200 and
// of those 16 weights within 163. A lane starts at -128 times its weights' sum, to undo the activations' offset.
// vpmaddubsw itself cannot saturate, since adjacent weights sum to 128 at most.
template <class Take>
INLINE void block_product(const uint8_t* a, const int8_t* w, Index apart, Take take) {
  using Stored = const int8_t(*)[sizeof(I)];
  Tile sum;
  UNROLL for (int k = 0; k < 8; ++k) {
    const I w0 = load_as<I>(w + 64 + 64 * k), w1 = load_as<I>(w + apart + 64 + 64 * k);
    UNROLL for (int r = 0; r < kTile; ++r) {
      // Both multiplications go before both additions, which spreads them best over the core's pipes.
      I x = splat(load_as<int32_t>(a + r * kBlock + 4 * k)), product;
      if (k == 0)
        asm volatile("vpmaddubsw %3, %2, %0\n\tvpmaddubsw %4, %2, %1\n\tvpaddw %5, %0, %0\n\tvpaddw %6, %1, %1"
                     : "=&v"(sum[r][0]), "=&v"(sum[r][1]) : "v"(x), "v"(w0), "v"(w1), "m"(*Stored(w)), "m"(*Stored(w + apart)));
      else
        asm volatile("vpmaddubsw %4, %2, %3\n\tvpmaddubsw %5, %2, %2\n\tvpaddw %3, %0, %0\n\tvpaddw %2, %1, %1"
                     : "+v"(sum[r][0]), "+v"(sum[r][1]), "+v"(x), "=&v"(product) : "v"(w0), "v"(w1));
    }
  }
  UNROLL for (int r = 0; r < kTile; ++r)
    UNROLL for (int h = 0; h < 2; ++h) take(r, h, add_halves(sum[r][h]));
}

#endif

// Multiplies 16-bit rows, `stride` apart, by `pairs` steps of [kPanel columns][2].
INLINE void wide_product(const int16_t* a, Index stride, const int16_t* b, Index pairs, PanelSums& out) {
  PanelSums sum = {};
  for (Index k = 0; k < pairs; k += 4)
    UNROLL for (int j = 0; j < 4; ++j) {
      I columns[kHalf];
      UNROLL for (int h = 0; h < kHalf; ++h) columns[h] = load_as<I>(b + 32 * (k + j) + 2 * kWidth * h);
      UNROLL for (int r = 0; r < kTile; ++r) {
#if defined(__AVX512VNNI__)
        asm volatile("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(sum[r][0]) : "v"(columns[0]), "m"(*(const int16_t(*)[2])(a + r * stride + 2 * (k + j))));
#else
        const I x = splat(load_as<int32_t>(a + r * stride + 2 * (k + j)));
        UNROLL for (int h = 0; h < kHalf; ++h) MULTIPLY_ADD("vpmaddwd", "vpaddd", sum[r][h], x, columns[h]);
#endif
      }
    }
  UNROLL for (int r = 0; r < kTile; ++r)
    UNROLL for (int h = 0; h < kHalf; ++h) out[r][h] = sum[r][h];
}

#else

#ifdef __ARM_FEATURE_DOTPROD
template <class Take>
INLINE void block_product(const uint8_t* a, const int8_t* w, Index, Take take) {
  int32x4_t sum[kTile][4] = {};
  UNROLL for (int half = 0; half < 2; ++half)
    UNROLL for (int r = 0; r < kTile; ++r) {
      const int8x16_t x = vreinterpretq_s8_u8(vld1q_u8(a + r * kBlock + 16 * half) ^ 0x80);
      UNROLL for (int c = 0; c < 4; ++c) {
        const int8_t* from = w + 64 + 256 * half + 16 * c;
        sum[r][c] = vdotq_laneq_s32(vdotq_laneq_s32(sum[r][c], vld1q_s8(from), x, 0), vld1q_s8(from + 64), x, 1);
        sum[r][c] = vdotq_laneq_s32(vdotq_laneq_s32(sum[r][c], vld1q_s8(from + 128), x, 2), vld1q_s8(from + 192), x, 3);
      }
    }
  UNROLL for (int r = 0; r < kTile; ++r) take(r, 0, load_as<I>(&sum[r][0])), take(r, 1, load_as<I>(&sum[r][2]));
}
#else
template <class Take>
INLINE void block_product(const uint8_t* a, const int8_t* w, Index, Take take) {
  int16_t columns[kPanel][kBlock];  // Plain dot products of these vectorise on every CPU.
  for (int k = 0; k < 8; ++k)
    for (int c = 0; c < kPanel; ++c)
      for (int j = 0; j < 4; ++j) columns[c][4 * k + j] = w[64 + 64 * k + 4 * c + j];
  for (int r = 0; r < kTile; ++r) {
    int16_t row[kBlock];
    for (int k = 0; k < kBlock; ++k) row[k] = a[r * kBlock + k] - 128;
    int32_t sums[kPanel];
    for (int c = 0; c < kPanel; ++c) {
      int32_t sum = 0;
      _Pragma("GCC unroll 1") for (int k = 0; k < kBlock; ++k) sum += row[k] * columns[c][k];
      sums[c] = sum;
    }
    take(r, 0, load(sums)), take(r, 1, load(sums + 8));
  }
}
#endif

inline void wide_product(const int16_t* a, Index stride, const int16_t* b, Index pairs, PanelSums& out) {
  for (int r = 0; r < kTile; ++r) {
    int32_t sums[kPanel] = {};
    for (Index k = 0; k < pairs; ++k)
      _Pragma("GCC unroll 1") for (int c = 0; c < kPanel; ++c)
        sums[c] += a[r * stride + 2 * k] * b[32 * k + 2 * c] + a[r * stride + 2 * k + 1] * b[32 * k + 2 * c + 1];
    out[r][0] = load(sums), out[r][1] = load(sums + 8);
  }
}

#endif

#ifndef VNNI
template <class Take>
INLINE void tile_product(const uint8_t* a, const Weights& weights, Index column, Index blocks, Take take) {
  const int8_t* w = weights.packed + column / kPanel * blocks * kPanelBytes;
  if (blocks == 1) return block_product(a, w, second_half(1), take);
  Tile sum = {};
  for (Index b = 0; b < blocks; ++b)
    block_product(a + b * kTileBytes, w + b * kPanelBytes, second_half(blocks), [&](int r, int h, I part) { sum[r][h] += part; });
  UNROLL for (int r = 0; r < kTile; ++r) take(r, 0, sum[r][0]), take(r, 1, sum[r][1]);
}
#endif
