// The decoder of reader.h for AVX-512. It finds each slot's symbol by a binary search in registers, 32 lanes at a
// time, which is quicker than any look-up in memory. A state is kept as two 16-bit halves.

template <class S>
class FastReader {
 public:
  FastReader(const FastTables& tables, const Fields& fields, const uint8_t* stream, Index size)
      : starts_(tables.starts[!fields.by_column]), lanes_(fields.lanes), stream_(stream), at_(fields.units), size_(size) {
    for (Index lane = 0; lane < lanes_; ++lane) {
      const uint32_t state = load_as<uint32_t>(stream + fields.states + 4 * lane);
      lows_[lane] = state, highs_[lane] = state >> 16;
    }
  }

  void expect(const uint16_t* contexts) { contexts_ = contexts; }

  NOINLINE void read(uint16_t* uppers, Index count, RunningSums*) {
    const uint16_t* const contexts = contexts_;
    const Index lanes = lanes_, last = size_ - 4 * lanes;  // A step takes at most two units for each lane.
    Index at = at_, done = 0;
    if (lanes >= 2 * kLanes)
      for (const bool expands = __builtin_cpu_supports("avx512vbmi2"); done + lanes <= count && at <= last; done += lanes) {
        if (lanes == 2 * kLanes) step<kRoomy, 2>(at, contexts + done, uppers + done, lanes);
        else if (expands) step<kExpanding, 4>(at, contexts + done, uppers + done, lanes);
        else step<kRoomy, 4>(at, contexts + done, uppers + done, lanes);
      }
    for (; done < count; done += lanes) step<kCareful, 1>(at, contexts + done, uppers + done, least(lanes, count - done));
    at_ = at;
  }

  bool finished() const {
    bool right = at_ == size_;
    for (Index lane = 0; lane < lanes_; ++lane) right &= (uint32_t(highs_[lane]) << 16 | lows_[lane]) == kLowestState;
    return right;
  }

 private:
  static constexpr Index kLanes = 32;
  using H = uint16_t __attribute__((vector_size(2 * kLanes)));
  using Mask = __mmask32;

  // With kRoomy, the lanes fill whole groups and the stream is long enough. With kExpanding, the CPU also has VBMI2.
  enum Path { kCareful, kRoomy, kExpanding };

  static INLINE H all(uint16_t x) { return H{} + x; }
  static INLINE H pick(Mask mask, H yes, H no) { return (H)_mm512_mask_blend_epi16(mask, (__m512i)no, (__m512i)yes); }
  static INLINE H add_where(Mask mask, H x, uint16_t n) { return (H)_mm512_mask_add_epi16((__m512i)x, mask, (__m512i)x, (__m512i)all(n)); }
  static INLINE Mask at_least(H a, H b) { return _mm512_cmpge_epu16_mask((__m512i)a, (__m512i)b); }
  static INLINE Mask first_lanes(Index count) { return count >= kLanes ? ~0u : (1u << most(count, 0)) - 1; }

  // Finds the symbol that owns each lane's slot. Two comparisons choose a quarter of the table, and four a symbol in it.
  struct Search {
    const uint16_t (*starts)[kLanes];
    H key;    // The slot, above six set bits.
    H place;  // The table, and then its quarter too, as the last index of `FastTables::starts`.
    H entry = {}, next = {};  // The nearest entries at or below the key, and above it. 0 also stands for the table's end.
    Mask above[6];            // The result of each comparison, and so the symbol's bits from the highest down.

    // The entry halfway through the range that `Depth` comparisons leave, if the first `Known` put it at `Symbol`.
    template <int Depth, int Known = Depth, int Symbol = (32 >> Depth)>
    INLINE H middle() const {
      if constexpr (Depth < 2) return start(0, place + all(Symbol / 2));
      else if constexpr (Known == 2) return start(Symbol, place);
      else return pick(above[Known - 1], middle<Depth, Known - 1, Symbol + (64 >> Known)>(), middle<Depth, Known - 1, Symbol>());
    }

    template <int Depth>
    INLINE void halve() {
      const H half = middle<Depth>();
      above[Depth] = at_least(key, half);
      entry = pick(above[Depth], half, entry), next = pick(above[Depth], next, half);
      if (Depth < 2) place = add_where(above[Depth], place, 16 >> Depth);
    }

    INLINE H start(int symbol, H at) const { return (H)_mm512_permutexvar_epi16((__m512i)at, load_as<__m512i>(starts[symbol])); }
  };

  // Returns the next unit for each lane that wants one. The other lanes' values are undefined.
  template <Path Taken>
  INLINE H take(Index& at, Mask wanted) const {
    if constexpr (Taken != kExpanding) {
      const auto half = [&](uint16_t set) {  // Past the end it reads zeros, and `at` then shows the overrun.
        const __m256i units = Taken == kRoomy ? load_as<__m256i>(stream_ + at)
                                              : _mm256_maskz_loadu_epi16(first_lanes((size_ - at) / 2), stream_ + least(at, size_));
        at += 2 * Index(__builtin_popcount(set));
        return _mm512_maskz_expand_epi32(set, _mm512_cvtepu16_epi32(units));
      };
      const __m512i first = half(wanted), second = half(wanted >> 16);
      return (H)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packus_epi32(first, second));
    } else {  // In assembly, because the compiler must not use VBMI2 anywhere else.
      H units = load_as<H>(stream_ + at);
      asm volatile("vpexpandw %0, %0%{%1%}%{z%}" : "+v"(units) : "Yk"(wanted));
      at += 2 * Index(__builtin_popcount(wanted));
      return units;
    }
  }

  // Decodes one element for each of the first `count` lanes. Each instruction waits for the one before, so `Group` vectors go through
  // every stage together.
  template <Path Taken, int Group>
  INLINE void step(Index& at, const uint16_t* contexts, uint16_t* uppers, Index count) {
    constexpr int kSpare = 16 - S::kTakenBits;  // The bits of the low half that lie above the slot.
    const auto starts = starts_;
    H keys[kMaxFastLanes / kLanes], highest = {};
    for (Index first = 0; first < count; first += Group * kLanes) {
      Search searches[Group];
      UNROLL for (int v = 0; v < Group; ++v) {
        const H context = load_as<H>(contexts + first + v * kLanes), low = load_as<H>(lows_ + first + v * kLanes);
        searches[v] = {starts, low << kSpare | 63, table_of(context)};
      }
      UNROLL for (Search& search : searches) search.template halve<0>();
      UNROLL for (Search& search : searches) search.template halve<1>();
      UNROLL for (Search& search : searches) search.template halve<2>();
      UNROLL for (Search& search : searches) search.template halve<3>();
      UNROLL for (Search& search : searches) search.template halve<4>();
      UNROLL for (Search& search : searches) search.template halve<5>();

      H lows[Group], highs[Group];
      Mask hungry[Group];
      UNROLL for (int v = 0; v < Group; ++v) {
        const Search& found = searches[v];
        const Index lane = first + v * kLanes;
        const Mask active = Taken == kCareful ? first_lanes(count - lane) : ~0u;
        const H low = load_as<H>(lows_ + lane), high = load_as<H>(highs_ + lane);
        // The new state is frequency * (the state above its slot) + the slot's place in its symbol, in 32 bits.
        const H frequency = ((found.next | 63) - found.entry) >> 6, factor = frequency << kSpare;
        H addend = (found.key - found.entry) >> 6;
        if constexpr (kSpare > 0) addend += frequency * (low >> (16 - kSpare));
        const H sum = factor * high + addend, product_high = (H)_mm512_mulhi_epu16((__m512i)factor, (__m512i)high);
        const Mask no_carry = at_least(sum, addend);
        hungry[v] = _mm512_mask_testn_epi16_mask(no_carry, (__m512i)product_high, (__m512i)product_high) & active;
        lows[v] = pick(active, sum, low), highs[v] = pick(active, add_where(no_carry, product_high + 1, -1), high);

        const H top = add_where(found.above[0], load_as<H>(contexts + lane) + (found.entry & (kSteps - 1)), 1 << S::kLevelBits);
        store(uppers + lane, top << S::kMiddleBits | (low & S::kMiddleMask));
        const H key = keys[size_t(lane) / kLanes] = pick(active, found.key, H{});
        highest = key > highest ? key : highest;
      }
      UNROLL for (int v = 0; v < Group; ++v) {
        store(lows_ + first + v * kLanes, pick(hungry[v], take<Taken>(at, hungry[v]), lows[v]));
        store(highs_ + first + v * kLanes, pick(hungry[v], lows[v], highs[v]));
      }
      // A vector's elements take 64 bytes, and about two thirds of that in the stream.
      prefetch_ahead(stream_ + least(at, size_), Group * 48), prefetch_ahead(uppers + first, Group * 64);
    }
    const H escape = all(0xffff);  // The key of the last slot, which is the escape's only one.
    if (__builtin_expect(at_least(highest, escape), 0))
      for (Index lane = 0; lane < count; lane += kLanes) {
        const Mask escaped = at_least(keys[size_t(lane) / kLanes], escape);
        store(uppers + lane, pick(escaped, take<Taken>(at, escaped), load_as<H>(uppers + lane)));
      }
  }

  const uint16_t (*const starts_)[kLanes];
  const uint16_t* contexts_ = nullptr;
  const Index lanes_;
  const uint8_t* const stream_;
  Index at_;
  const Index size_;
  alignas(64) uint16_t lows_[kMaxFastLanes] = {}, highs_[kMaxFastLanes] = {};
};
