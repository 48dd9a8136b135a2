// Eight-lane vectors. The compiler lowers them for any CPU; AVX2 gets the instructions that it would not find.

using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));
using U = uint32_t __attribute__((vector_size(32)));

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))  // For a loop that needs every register to itself.
#define UNROLL _Pragma("GCC unroll 16")

constexpr I kLane = {0, 1, 2, 3, 4, 5, 6, 7};

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

template <class V>
INLINE V load_as(const void* from) { V v; std::memcpy(&v, from, sizeof v); return v; }
INLINE F load(const float* from) { return load_as<F>(from); }
INLINE I load(const int32_t* from) { return load_as<I>(from); }
template <class V>
INLINE void store(void* to, V v) { std::memcpy(to, &v, sizeof v); }

INLINE F splat(float x) { return F{x, x, x, x, x, x, x, x}; }
INLINE I splat(int32_t x) { return I{x, x, x, x, x, x, x, x}; }
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
INLINE F magnitude(F x) { return (F)((I)x & 0x7fffffff); }
INLINE I shift_left(I x, I n) { return (I)((U)x << (U)n); }
INLINE I shift_right(I x, I n) { return (I)((U)x >> (U)n); }

// Lane i takes lane i ^ Distance.
template <int Distance, class V>
INLINE V exchange(V x) {
  return __builtin_shufflevector(x, x, 0 ^ Distance, 1 ^ Distance, 2 ^ Distance, 3 ^ Distance, 4 ^ Distance,
                                 5 ^ Distance, 6 ^ Distance, 7 ^ Distance);
}

#ifdef __AVX2__

INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
INLINE I max(I a, I b) { return (I)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE I min(I a, I b) { return (I)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE I select(I mask, I a, I b) { return (I)_mm256_blendv_ps((F)b, (F)a, (F)mask); }
INLINE I nearest(F x) { return (I)_mm256_cvtps_epi32(x); }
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

// Ties to even, for |x| <= 2^22: the sum has no fraction bits left.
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

// Each returns its result in every lane.
template <class V>
INLINE V max_across(V x) { x = max(x, exchange<4>(x)); x = max(x, exchange<2>(x)); return max(x, exchange<1>(x)); }
INLINE I sum_across(I x) { x += exchange<4>(x); x += exchange<2>(x); return x + exchange<1>(x); }

INLINE int64_t wide_sum(I x) {
  int64_t sum = 0;
  for (int i = 0; i < 8; ++i) sum += x[i];
  return sum;
}

// Zero stands in for anything outside [2^-60, 2^30), NaN included.
INLINE F clean(F x) {
  const I size = (I)magnitude(x);
  return (F)((I)x & (size > (67 << 23) - 1) & (size < 157 << 23));
}

// 2^x for |x| <= 40: a table of eighths of an octave, then two terms of the series.
INLINE F power_of_two(F x) {
  constexpr I eighths = {0x3f800000, 0x3f8b95c1, 0x3f9837f0, 0x3fa5fed6, 0x3fb504f3, 0x3fc5672a, 0x3fd744fc, 0x3feac0c6};
  const F scaled = x * 8.0f;
  const I step = nearest(scaled);
  const F rest = scaled - to_float(step);
  const F coarse = (F)(permute(eighths, step) + shift_left(step >> 3, splat(23)));
  return coarse * ((rest * 0x1.ecp-9f + 0x1.62ep-4f) * rest + 1.0f);
}
