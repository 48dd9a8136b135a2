// The decoder of reader.h for AVX2. A state is kept as two 16-bit halves, so that one instruction serves 16 lanes.

// For each set of eight lanes, the byte shuffle that deals them the next units in turn.
struct UnitOrders {
  alignas(16) uint8_t take[256 * 16];
  constexpr UnitOrders() : take() {
    for (int set = 0; set < 256; ++set)
      for (int lane = 0, rank = 0; lane < 8; ++lane)
        if (set >> lane & 1) take[16 * set + 2 * lane] = 2 * rank, take[16 * set + 2 * lane + 1] = 2 * rank + 1, ++rank;
  }
};
constexpr UnitOrders kUnitOrders;

template <class S>
class FastReader {
 public:
  FastReader(const FastTables& tables, const Fields& fields, const uint8_t* stream, Index size)
      : table_(tables.by_slot[fields.first_shape()]), lanes_(fields.lanes), stream_(stream), at_(fields.units), size_(size) {
    for (Index lane = 0; lane < lanes_; ++lane) {
      const uint32_t state = load_as<uint32_t>(stream + fields.states + 4 * lane);
      lows_[lane] = state, highs_[lane] = state >> 16;
    }
  }

  NOINLINE void expect(const uint16_t* contexts) {
    for (Index at = 0; at < kTileElements; at += kLanes) {
      const H context = load_as<H>(contexts + at);
      store(origins_ + at, context << S::kMiddleBits), store(tables_ + at, table_of(context) << kFastSlotBits);
    }
    std::memcpy(tables_ + kTileElements, tables_, 2 * lanes_);
    for (Index at = 0; at < lanes_; at += kLanes) find_slots(at, load_as<H>(lows_ + at), tables_);
  }

  // A step has two loops. Each mixes loads with arithmetic, and keeps its chains of dependent instructions short.
  NOINLINE void read(uint16_t* uppers, Index count, RunningSums* sums) {
    const Index lanes = lanes_;
    Index done = 0;
    for (; done + lanes <= count; done += lanes) {
      const auto fetch_owners = [this, table = table_](Index at) { fetch(table, at); };
      if (sums) sums->advance(lanes, fetch_owners);
      else for (Index at = 0; at < lanes; at += kLanes) fetch_owners(at);
      const uint8_t *const first = at_ + 2 * lanes <= size_ ? stream_ + at_ : padded_end(), *units = first;
      H highest = {};
      for (Index at = 0; at < lanes; at += kLanes) {
        highest = larger(highest, owners(at));
        find_slots(at, refill(units, at, pop_symbols(at, origins_ + done, uppers + done)), tables_ + done + lanes);
        prefetch_ahead(units, 1), prefetch_ahead(uppers + done + at, 1);
      }
      at_ += units - first;
      if (bytes_set((H)(highest == kEscape))) read_escapes(uppers + done, lanes);
    }
    if (done < count) partial_step(origins_ + done, uppers + done, count - done);
  }

  bool finished() const {
    bool right = at_ == size_;
    for (Index lane = 0; lane < lanes_; ++lane) right &= (uint32_t(highs_[lane]) << 16 | lows_[lane]) == kLowestState;
    return right;
  }

 private:
  static constexpr Index kLanes = 16;
  static constexpr uint16_t kSlotMask = kFastSlots - 1, kEscape = (2 * kSteps - 1) << kFastSlotBits | 1;  // The escape is the highest owner.
  using H = uint16_t __attribute__((vector_size(2 * kLanes)));
  using Signed = int16_t __attribute__((vector_size(2 * kLanes)));
  // `hungry` marks the lanes that need a unit. `sets` has a bit for each: the first eight from bit 0, and the others from bit 16.
  struct State { H low, high, hungry; size_t sets; };

  static INLINE H larger(H a, H b) { return a > b ? a : b; }
  static INLINE unsigned bytes_set(H mask) { return _mm256_movemask_epi8((__m256i)mask); }

  INLINE void find_slots(Index at, H low, const uint16_t* tables) {
    store(indices_ + at, (S::kTakenBits == 16 ? low >> S::kMiddleBits : low >> S::kMiddleBits & kSlotMask) | load_as<H>(tables + at));
  }

  // Looks up the entries of the lanes from `at`: those of the even lanes, and then those of the odd. Separate loads beat a
  // gather on Zen, and where microcode guards gathers against the Downfall leak.
  INLINE void fetch(const int32_t* table, Index at) {
    UNROLL for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] = load_as<uint32_t>(indices_ + at + 8 * half + 2 * i);
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const auto entry = [&](int i) { return table[uint16_t(pairs[i] >> 16 * odd)]; };
        const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(entry(0)), entry(1), 1);
        store(entries_ + 2 * at + kLanes * odd + 8 * half, _mm_insert_epi32(_mm_insert_epi32(two, entry(2), 2), entry(3), 3));
      }
    }
  }

  // Returns the low halves of the entries in the lanes' order, or with `high` the high ones.
  INLINE H owners(Index at, int high = 0) const {
    const uint16_t* const even = entries_ + 2 * at + high;
    return (H)_mm256_blend_epi16(load_as<__m256i>(even), load_as<__m256i>(even + kLanes - 1), 0xaa);
  }

  // Writes the upper bits of the lanes from `at`, and returns their states without those.
  INLINE State pop_symbols(Index at, const uint16_t* origins, uint16_t* uppers) const {
    constexpr int kSpare = 16 - S::kTakenBits;  // The bits of the low half that lie above the slot.
    const H owner = owners(at), frequency = owner & kSlotMask, factor = frequency << kSpare;
    const H low = load_as<H>(lows_ + at), high = load_as<H>(highs_ + at);
    // The new state is frequency * (the state above its slot) + the slot's place in its symbol, in 32 bits.
    H addend = owners(at, 1);
    if constexpr (kSpare > 0) addend += frequency * (low >> (16 - kSpare));
    const H product = factor * high, sum = product + addend, carry = (product & ~sum) >> 15;  // The addend is below 2^15.
    const H above = (H)_mm256_mulhi_epu16((__m256i)factor, (__m256i)high) + carry, hungry = (H)(above == 0);
    const size_t sets = bytes_set((H)_mm256_packs_epi16((__m256i)hungry, __m256i{}));
    const H symbol = (H)((Signed)owner >> (kFastSlotBits - S::kMiddleBits)) & uint16_t(S::kSymbolMask << S::kMiddleBits);
    store(uppers + at, (load_as<H>(origins + at) + symbol) | (low & S::kMiddleMask));
    return {sum, above, hungry, sets};
  }

  // Stores the states of the lanes from `at`, after giving a unit to each that needs one. Returns their low halves.
  INLINE H refill(const uint8_t*& units, Index at, State state) {
    const size_t first = state.sets & 255;
    const __m256i next = _mm256_set_m128i(load_as<__m128i>(units + 2 * size_t(__builtin_popcountl(first))), load_as<__m128i>(units));
    const __m256i order = _mm256_set_m128i(load_as<__m128i>(kUnitOrders.take + (state.sets >> 12)), load_as<__m128i>(kUnitOrders.take + 16 * first));
    const H low = (H)_mm256_blendv_epi8((__m256i)state.low, _mm256_shuffle_epi8(next, order), (__m256i)state.hungry);
    store(lows_ + at, low), store(highs_ + at, state.high | (state.low & state.hungry));
    units += 2 * size_t(__builtin_popcountl(state.sets));
    return low;
  }

  // Returns a copy of what is left of the stream, with room for a step to read past it. `at_` then shows any overrun.
  NOINLINE const uint8_t* padded_end() {
    std::memcpy(end_, stream_ + least(at_, size_), most(size_ - at_, 0));
    return end_;
  }

  // A part's last step may use only the first `count` lanes.
  NOINLINE void partial_step(const uint16_t* origins, uint16_t* uppers, Index count) {
    for (Index at = 0; at < count; at += kLanes) {
      fetch(table_, at);
      const State state = pop_symbols(at, origins, uppers);
      for (Index i = 0; i < least(kLanes, count - at); ++i)
        lows_[at + i] = state.hungry[i] ? next_unit() : state.low[i], highs_[at + i] = state.hungry[i] ? state.low[i] : state.high[i];
    }
    read_escapes(uppers, count);
  }

  NOINLINE void read_escapes(uint16_t* uppers, Index count) {
    for (Index at = 0; at < count; at += kLanes)
      for (unsigned set = bytes_set((H)(owners(at) == kEscape)) & 0x55555555; set; set &= set - 1)
        if (const Index lane = at + __builtin_ctz(set) / 2; lane < count) store(uppers + lane, next_unit());
  }

  // Past the end it reads the last unit again, and `at_` then shows the overrun.
  INLINE uint16_t next_unit() { return load_as<uint16_t>(stream_ + least(at_ += 2, size_) - 2); }

  const int32_t* const table_;
  const Index lanes_;
  const uint8_t* const stream_;
  Index at_;
  const Index size_;
  alignas(64) uint16_t lows_[kMaxFastLanes], highs_[kMaxFastLanes], indices_[kMaxFastLanes], entries_[2 * kMaxFastLanes];
  // For each element of a tile: its upper bits with symbol 0, and where its table starts. A step finds the next one's slots, so
  // the first step's tables come again at the end.
  uint16_t origins_[kTileElements], tables_[kTileElements + kMaxFastLanes];
  uint8_t end_[2 * kMaxFastLanes] = {};
};
