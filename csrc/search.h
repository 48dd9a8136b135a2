// Finding the symbol that owns a slot without reading memory, on AVX-512. The table from slots to symbols is four times
// the size of the L1 cache, so a binary search in registers is quicker. It works on a token's 32 lanes at a time, as
// 16-bit numbers: the low halves belong to the token's first vector, and the high halves to its second.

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
