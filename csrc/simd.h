// The vector types and helpers that all kernels are written in. They use GCC's vector extensions, which compile for any
// CPU, with x86 intrinsics where the compiler would not find the best instruction.

#ifdef __AVX512F__
constexpr int kWidth = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#else
constexpr int kWidth = 8;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#endif
constexpr int kParts = kBlock / kWidth, kHalf = kParts / 2;  // Vectors in a block, and in half a block or a panel.

using F = float __attribute__((vector_size(4 * kWidth)));
using I = int32_t __attribute__((vector_size(4 * kWidth)));
using U = uint32_t __attribute__((vector_size(4 * kWidth)));

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))  // For a loop that needs every register to itself.
#define UNROLL _Pragma("GCC unroll 16")

constexpr I kLane = {EACH_LANE()};

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

template <class V>
INLINE V load_as(const void* from) { V v; std::memcpy(&v, from, sizeof v); return v; }
INLINE F load(const float* from) { return load_as<F>(from); }
INLINE I load(const int32_t* from) { return load_as<I>(from); }
template <class V>
INLINE void store(void* to, V v) { std::memcpy(to, &v, sizeof v); }

// Prefetches `size` bytes one page past `now`, because the hardware prefetcher stops at page boundaries. The address
// need not be valid.
INLINE void prefetch_ahead(const void* now, Index size) {
  for (Index at = 0; at < size; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(now) + 4096 + at));
}

#define SAME(lane) x
INLINE F splat(float x) { return F{EACH_LANE(SAME)}; }
INLINE I splat(int32_t x) { return I{EACH_LANE(SAME)}; }
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
// Returns a mask of the lanes whose items lie before `stop`, if lane 0 holds item `first`.
INLINE I lanes_before(Index stop, Index first) { return kLane < int32_t(stop - first); }
INLINE F magnitude(F x) { return (F)((I)x & 0x7fffffff); }
INLINE F square_root(F x) {
  for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
INLINE I shift_left(I x, I n) { return (I)((U)x << (U)n); }
INLINE I shift_right(I x, I n) { return (I)((U)x >> (U)n); }

// Keeps the compiler from moving the computation of `x` past later ones that are settled too.
template <class V>
INLINE void settle([[maybe_unused]] V& x) {
#ifdef __AVX2__
  asm volatile("" : "+v"(x));
#endif
}

// Lane i takes lane i ^ Distance.
template <int Distance, class V>
INLINE V exchange(V x) {
#define PARTNER(lane) (lane ^ Distance) % kWidth
  return __builtin_shufflevector(x, x, EACH_LANE(PARTNER));
}

#if defined(__AVX512F__)

INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
INLINE I max(I a, I b) { return a > b ? a : b; }
INLINE I min(I a, I b) { return a < b ? a : b; }
INLINE I select(I mask, I a, I b) { return mask ? a : b; }
INLINE I nearest(F x) { return (I)_mm512_cvtps_epi32(x); }
INLINE I add_halves(I x) { return (I)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
INLINE unsigned lanes_set(I mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE I permute(I table, I index) { return (I)_mm512_permutexvar_epi32((__m512i)index, (__m512i)table); }
INLINE I lookup(const int32_t* table, I index) { return (I)_mm512_i32gather_epi32((__m512i)index, table, 4); }
INLINE I lookup(const uint8_t* table, I index) { return (I)_mm512_i32gather_epi32((__m512i)index, table, 1) & 255; }
INLINE I load_u16(const void* from) { return (I)_mm512_cvtepu16_epi32(load_as<__m256i>(from)); }
INLINE void store_u16(void* to, I x) { store(to, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE void store_32_i8(void* to, const I* x, uint8_t flip) {
  const __m256i bytes = _mm256_set_m128i(_mm512_cvtepi32_epi8((__m512i)x[1]), _mm512_cvtepi32_epi8((__m512i)x[0]));
  store(to, bytes ^ _mm256_set1_epi8(flip));
}

#elif defined(__AVX2__)

INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
INLINE I max(I a, I b) { return (I)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE I min(I a, I b) { return (I)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE I select(I mask, I a, I b) { return (I)_mm256_blendv_ps((F)b, (F)a, (F)mask); }
INLINE I nearest(F x) { return (I)_mm256_cvtps_epi32(x); }
INLINE I add_halves(I x) { return (I)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
INLINE unsigned lanes_set(I mask) { return _mm256_movemask_ps((F)mask); }
INLINE I permute(I table, I index) { return (I)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)index); }
INLINE I lookup(const int32_t* table, I index) { return (I)_mm256_i32gather_epi32(table, (__m256i)index, 4); }
// Reads three bytes past the last entry.
INLINE I lookup(const uint8_t* table, I index) { return (I)_mm256_i32gather_epi32((const int*)table, (__m256i)index, 1) & 255; }
INLINE I load_u16(const void* from) { return (I)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)); }

INLINE void store_u16(void* to, I x) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE void store_32_i8(void* to, const I* x, uint8_t flip) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                           _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  store(to, permute((I)bytes, I{0, 4, 1, 5, 2, 6, 3, 7}) ^ (I)_mm256_set1_epi8(flip));
}

#else

INLINE I select(I mask, I a, I b) { return (a & mask) | (b & ~mask); }
INLINE F max(F a, F b) { for (int i = 0; i < 8; ++i) a[i] = a[i] > b[i] ? a[i] : b[i]; return a; }
INLINE F min(F a, F b) { for (int i = 0; i < 8; ++i) a[i] = a[i] < b[i] ? a[i] : b[i]; return a; }
INLINE I max(I a, I b) { for (int i = 0; i < 8; ++i) a[i] = a[i] > b[i] ? a[i] : b[i]; return a; }
INLINE I min(I a, I b) { for (int i = 0; i < 8; ++i) a[i] = a[i] < b[i] ? a[i] : b[i]; return a; }

// Rounds to the nearest integer, ties to even, for |x| <= 2^22: adding the constant leaves no fraction bits.
INLINE I nearest(F x) { return (I)(x + 0x1.8p23f) - 0x4b400000; }

INLINE unsigned lanes_set(I mask) {
  unsigned bits = 0;
  for (int i = 0; i < 8; ++i) bits |= (mask[i] < 0) << i;
  return bits;
}

INLINE I permute(I table, I index) { for (int i = 0; i < 8; ++i) index[i] = table[index[i] & 7]; return index; }

template <class T>
INLINE I lookup(const T* table, I index) { for (int i = 0; i < 8; ++i) index[i] = table[index[i]]; return index; }

using U16 = uint16_t __attribute__((vector_size(16)));
INLINE I load_u16(const void* from) { return __builtin_convertvector(load_as<U16>(from), I); }
INLINE void store_u16(void* to, I x) { store(to, __builtin_convertvector(x, U16)); }

INLINE void store_32_i8(void* to, const I* x, uint8_t flip) {
  for (int i = 0; i < 32; ++i) static_cast<uint8_t*>(to)[i] = static_cast<uint8_t>(x[i / 8][i % 8]) ^ flip;
}

#endif

template <class V>
INLINE V clamp(V x, V low, V high) { return min(max(x, low), high); }

// Each of these reductions returns its result in every lane.
template <class V>
INLINE V max_across(V x) {
  if (kWidth > 8) x = max(x, exchange<8>(x));
  x = max(x, exchange<4>(x)), x = max(x, exchange<2>(x));
  return max(x, exchange<1>(x));
}
INLINE I sum_across(I x) {
  if (kWidth > 8) x += exchange<8>(x);
  x += exchange<4>(x), x += exchange<2>(x);
  return x + exchange<1>(x);
}

// One stage of reducing kWidth vectors at once, which takes a third of the work of reducing each alone. It combines lanes
// that are `Distance` apart, and merges vectors that are as far apart. `done` has the distances of the earlier stages. After
// every distance, in any order, lane i of `x[0]` has the result for what was `x[i]`.
template <int Distance, class V, class Combine>
INLINE void fold(V* x, int done, Combine combine) {
  if constexpr (Distance < kWidth) {
#define LOWER(lane) (lane & Distance ? kWidth + lane - Distance : lane)
#define UPPER(lane) (lane & Distance ? kWidth + lane : lane + Distance)
    UNROLL for (int i = 0; i < kWidth; ++i)
      if (!(i & (done | Distance)))
        x[i] = combine(__builtin_shufflevector(x[i], x[i + Distance], EACH_LANE(LOWER)), __builtin_shufflevector(x[i], x[i + Distance], EACH_LANE(UPPER)));
  }
}

template <class V, class Combine>
INLINE V reduce_each(V* x, Combine combine) {
  fold<8>(x, 0, combine), fold<4>(x, 8, combine), fold<2>(x, 12, combine), fold<1>(x, 14, combine);
  return x[0];
}

INLINE int64_t wide_sum(I x) {
  int64_t sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += x[i];
  return sum;
}

// Replaces with zero every value whose magnitude is outside [2^-60, 2^30), NaN included.
INLINE F clean(F x) {
  // The valid range now starts at INT32_MIN, so one signed comparison tests both of its ends.
  const I moved = (I)((U)magnitude(x) + (0x80000000u - (67u << 23)));
  return (F)((I)x & (moved < INT32_MIN + (90 << 23)));
}

// Returns 2^x for |x| <= 40, from a table of eighths of an octave and two terms of the series.
INLINE F power_of_two(F x) {
  constexpr int32_t bits[] = {0x3f800000, 0x3f8b95c1, 0x3f9837f0, 0x3fa5fed6, 0x3fb504f3, 0x3fc5672a, 0x3fd744fc, 0x3feac0c6};
#define EIGHTH(lane) bits[lane % 8]
  constexpr I eighths = {EACH_LANE(EIGHTH)};
  const F scaled = x * 8.0f;
  const I step = nearest(scaled);
  const F rest = scaled - to_float(step);
  const F coarse = (F)(permute(eighths, step) + shift_left(step >> 3, splat(23)));
  return coarse * ((rest * 0x1.ecp-9f + 0x1.62ep-4f) * rest + 1.0f);
}
