// Finding the symbol that owns a slot without the table from slots to symbols, which is four times the size of the L1 cache.

// AVX-512 does a binary search in registers. It works on a token's 32 lanes at a time, as 16-bit numbers: the low halves
// belong to the token's first vector, and the high halves to its second.
#ifdef __AVX512BW__

constexpr bool kSearches = true;

class Search {
 public:
  Search() = default;
  INLINE Search(const SearchTables& tables, const Grid* grids, const I* states)
      : slot_(join(states[0], states[1]) & (kSlots - 1)), place_(join(grids[0].table, grids[1].table)),
        start_(entry(tables.lowest)), end_(entry(tables.beyond)) {}

  template <int Depth>
  INLINE void halve(const SearchTables& tables) {
    const uint16_t* middles = tables.middles[Depth];
    H middle = Depth < 4 ? entry(middles) : entry_of_64(middles);
    if (Depth == 5) middle = pick(_mm512_test_epi16_mask((__m512i)place_, _mm512_set1_epi16(64)), entry_of_64(middles + 64), middle);
    const __mmask32 above = _mm512_cmpge_epu16_mask((__m512i)slot_, (__m512i)middle);
    const __m512i doubled = (__m512i)(place_ + place_);
    place_ = (H)_mm512_mask_sub_epi16(doubled, above, doubled, _mm512_set1_epi16(-1));
    start_ = pick(above, middle, start_), end_ = pick(above, end_, middle);
  }

  // Removes the slots that it found from the states. Returns false, and leaves the states unchanged, if a symbol lies outside
  // its range or an element spans several cells.
  template <class W>
  INLINE bool pop(const Grid* grids, I* states, I* symbols) const {
    constexpr uint16_t kPath = (1 << SearchTables::kDepth) - 1, kFirst = SearchTables::kFirst;
    const H symbol = (place_ & kPath) + kFirst, frequency = end_ - start_, within = slot_ - start_;
    symbols[0] = half(symbol, 0), symbols[1] = half(symbol, 1);
    const I wide = W::wide(grids[0], grids[0].origin + symbols[0]) | W::wide(grids[1], grids[1].origin + symbols[1]);
    if (__builtin_expect(_mm512_cmpge_epu16_mask((__m512i)within, (__m512i)frequency) | lanes_set(wide), 0)) return false;
    UNROLL for (int i = 0; i < 2; ++i) states[i] = (I)((U)half(frequency, i) * ((U)states[i] >> kSlotBits)) + half(within, i);
    return true;
  }

 private:
  using H = uint16_t __attribute__((vector_size(64)));

  static INLINE H pick(__mmask32 mask, H yes, H no) { return (H)_mm512_mask_blend_epi16(mask, (__m512i)no, (__m512i)yes); }
  static INLINE H join(I low, I high) { return (H)((low & 0xffff) | (I)((U)high << 16)); }
  static INLINE I half(H x, int which) { return which ? (I)((U)x >> 16) : (I)x & 0xffff; }

  INLINE H entry(const uint16_t* table) const { return (H)_mm512_permutexvar_epi16((__m512i)place_, load_as<__m512i>(table)); }
  INLINE H entry_of_64(const uint16_t* table) const {
    return (H)_mm512_permutex2var_epi16(load_as<__m512i>(table), (__m512i)place_, load_as<__m512i>(table + 32));
  }

  H slot_;
  H place_;         // The table, followed by the result of each comparison so far.
  H start_, end_;   // The nearest first slots at or below the slot, and above it.
};

// Each instruction of a search waits for the one before, so `Group` tokens go through every stage together. Returns the
// set of tokens for which the search failed.
template <class W, int Group>
INLINE unsigned search(const SearchTables& tables, const Grid* grids, I* states, I* symbols) {
  Search searches[Group];
  UNROLL for (int t = 0; t < Group; ++t) searches[t] = Search(tables, grids + kParts * t, states + kParts * t);
  UNROLL for (Search& each : searches) each.halve<0>(tables);
  UNROLL for (Search& each : searches) each.halve<1>(tables);
  UNROLL for (Search& each : searches) each.halve<2>(tables);
  UNROLL for (Search& each : searches) each.halve<3>(tables);
  UNROLL for (Search& each : searches) each.halve<4>(tables);
  UNROLL for (Search& each : searches) each.halve<5>(tables);
  unsigned failed = 0;
  UNROLL for (int t = 0; t < Group; ++t)
    failed |= unsigned(!searches[t].template pop<W>(grids + kParts * t, states + kParts * t, symbols + kParts * t)) << t;
  return failed;
}

#else

constexpr bool kSearches = false;

template <class W, int Group>
unsigned search(const SearchTables& tables, const Grid* grids, I* states, I* symbols);

#endif

// The sets of vectors in which a guess is wrong, and in which an element spans several cells.
struct Misses { unsigned wrong, wide; };

// On AVX2, one load from a small table guesses each slot's symbol and gives its slots too. About one guess in 200 is wrong.
#if defined(__AVX2__) && !defined(__AVX512BW__)

constexpr bool kGuesses = true;

// Separate loads beat a gather on Zen, and where microcode guards gathers against the Downfall leak.
INLINE I fetch(const uint32_t* table, const uint32_t* index) {
  const auto four = [&](const uint32_t* i) {
    const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(table[i[0]]), table[i[1]], 1);
    return _mm_insert_epi32(_mm_insert_epi32(two, table[i[2]], 2), table[i[3]], 3);
  };
  return (I)_mm256_set_m128i(four(index + 4), four(index));
}

// Guesses the symbols of `Count` vectors, and removes their slots from the states. A vector keeps its states if it is in either set of the result.
template <class W, int Count>
INLINE Misses guess(const SearchTables& tables, const Grid* grids, I* states, I* symbols) {
  constexpr int kBits = SearchTables::kBucketBits;
  alignas(32) uint32_t buckets[Count * kWidth];
  I before[Count];
  for (int i = 0; i < Count; ++i) {
    I state = states[i];
    settle(state), before[i] = state;  // Otherwise the compiler copies the array with a slow string instruction.
    store(buckets + kWidth * i, grids[i].table << (kSlotBits - kBits) | (state & (kSlots - 1)) >> kBits);
  }
  asm("" : "+m"(buckets));  // Makes the compiler read them back from memory, which beats extracting them.
  Misses misses = {};
  _Pragma("GCC unroll 1") for (int i = Count - 1; i >= 0; --i) {
    const I entry = fetch(tables.guesses, buckets + kWidth * i);
    const I frequency = (I)((U)entry >> 20), within = (states[i] - entry) & 0xfff, symbol = symbols[i] = entry >> 12 & 255;
    states[i] = (I)((U)frequency * ((U)states[i] >> kSlotBits)) + within;
    misses.wrong = 2 * misses.wrong + (lanes_set(within - frequency) != 255);
    misses.wide = 2 * misses.wide + (lanes_set(W::wide(grids[i], grids[i].origin + symbol)) != 0);
  }
  for (unsigned left = misses.wrong | misses.wide; left; left &= left - 1) states[__builtin_ctz(left)] = before[__builtin_ctz(left)];
  return misses;
}

#else

constexpr bool kGuesses = false;

template <class W, int Count>
Misses guess(const SearchTables& tables, const Grid* grids, I* states, I* symbols);

#endif
