// Interleaved rANS: a 32-bit state per lane, kept at 2^16 or above by 16-bit words from one shared stream.

constexpr int32_t kLowestState = 1 << 16;

#if defined(__AVX512F__)

INLINE I take_words(const uint8_t* from, unsigned set) { return (I)_mm512_maskz_expand_epi32(set, (__m512i)load_u16(from)); }
INLINE void give_words(uint8_t* end, I words, unsigned set) {
  const int count = __builtin_popcount(set);
  store_u16(end - 32, permute((I)_mm512_maskz_compress_epi32(set, (__m512i)words), kLane + count));
}

#elif defined(__AVX2__)

// For each set of lanes: the bytes of the next words that each lane takes, and which lanes fill the end of a vector.
struct LaneOrders {
  alignas(32) uint32_t take[256][8];
  alignas(32) int32_t give[256][8];
  constexpr LaneOrders() : take(), give() {
    for (int set = 0; set < 256; ++set)
      for (int lane = 0, rank = 0; lane < 8; ++lane)
        if (set >> lane & 1) take[set][lane] = 0x80800100 + 0x202 * rank, give[set][8 - __builtin_popcount(set) + rank++] = lane;
  }
};
constexpr LaneOrders kLaneOrders;

INLINE I take_words(const uint8_t* from, unsigned set) {
  return (I)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(from)), load_as<__m256i>(kLaneOrders.take[set]));
}
INLINE void give_words(uint8_t* end, I words, unsigned set) { store_u16(end - 16, permute(words, load(kLaneOrders.give[set]))); }

#else

INLINE I take_words(const uint8_t* from, unsigned set) {
  I words;
  for (int lane = 0; lane < 8; ++lane) words[lane] = load_as<uint16_t>(from), from += 2 * (set >> lane & 1);
  return words;
}

INLINE void give_words(uint8_t* end, I words, unsigned set) {
  for (int lane = 7; lane >= 0; --lane) store(end - 2, uint16_t(words[lane])), end -= 2 * (set >> lane & 1);
}

#endif

// Returns x / n for quotients below 2^17, for which a float estimate is at most one off.
INLINE I divide(I x, I n) {
  const I q = __builtin_convertvector(to_float((I)((U)x >> 1)) / (to_float(n) * 0.5f), I);
  const I rest = (I)((U)x - (U)q * (U)n);
  return q + (rest < 0) - (rest >= n);
}

// Reads words forwards. Past the end it reads zeros, and `at` then shows the overrun.
struct Reader {
  const uint8_t* data;
  Index at, size;

  // Returns the next word for each lane that wants one. The other lanes' values are undefined.
  // With `Roomy`, the caller has checked that a whole vector of words is left.
  template <bool Roomy = false>
  INLINE I take(I wanted) {
    const unsigned set = lanes_set(wanted);
    I words;
    if (Roomy || __builtin_expect(at + 2 * kWidth <= size, 1)) {
      words = take_words(data + at, set);
    } else {
      uint8_t last[2 * kWidth] = {};
      for (Index i = at; i < size; ++i) last[i - at] = data[i];
      words = take_words(last, set);
    }
    at += 2 * Index(__builtin_popcountl(set));
    return words;
  }

  template <bool Roomy = false>
  INLINE I refill(I state) {
#ifdef __AVX512F__
    if constexpr (Roomy) {  // Compilers would move the mask to a vector and back.
      const __mmask16 set = _mm512_cmplt_epu32_mask((__m512i)state, (__m512i)splat(kLowestState));
      const I words = take_words(data + at, set);
      at += 2 * __builtin_popcount(set);
      return (I)_mm512_mask_slli_epi32((__m512i)state, set, (__m512i)state, 16) | words;
    }
#endif
    const I hungry = (I)((U)state >> 16) == 0;
    return select(hungry, (I)((U)state << 16) | take<Roomy>(hungry), state);
  }
};

// Removes the top `count` bits of the state's low 16. The state then needs a refill.
INLINE I pop_bits(I state, I count) {
  const I below = shift_right(splat(0xffff), count);
  return (shift_right(state, count) & ~below) | (state & below);
}

// Writes words backwards from `end`, and may overwrite the 32 bytes before the last word written.
struct Writer {
  uint8_t* end;

  INLINE I drain(I state, I full) {
    const unsigned set = lanes_set(full);
    give_words(end, state & 0xffff, set);
    end -= 2 * __builtin_popcount(set);
    return select(full, (I)((U)state >> 16), state);
  }

  INLINE I push(I state, I start, I frequency) {
    state = drain(state, (I)((U)state >> (32 - kSlotBits)) >= frequency);
    const U q = (U)divide(state, frequency);
    return (I)((U)state + q * (U)((1 << kSlotBits) - frequency) + (U)start);
  }

  // `bits` holds `count` bits at the top of its low 16.
  INLINE I push_bits(I state, I bits, I count) {
    const I kept = 16 - count;
    state = drain(state, shift_right((I)((U)state >> 16), kept) != 0);
    return (I)((U)shift_right(state, kept) << 16) | bits | (state & (shift_left(splat(1), kept) - 1));
  }
};
