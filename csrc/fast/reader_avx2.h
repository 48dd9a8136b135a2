// The decoder of reader.h for AVX2.

using Halves = uint16_t __attribute__((vector_size(32)));

// The low 16 bits of each lane of two vectors.
INLINE Halves low_halves(I a, I b) {
  return (Halves)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)(a & 0xffff), (__m256i)(b & 0xffff)), 0xd8);
}

// Lane i takes table[index[i]]. Separate loads beat a gather on Zen, and where microcode guards gathers
// against the Downfall leak.
INLINE I fetch(const int32_t* table, const uint16_t* index) {
  const auto entry = [&](int lane) { return _mm256_set1_epi32(table[index[lane]]); };
  const auto two = [&](int lane) { return _mm256_blend_epi32(entry(lane), entry(lane + 1), 0xaa); };
  const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xcc); };
  return (I)_mm256_blend_epi32(four(0), four(4), 0xf0);
}

template <class S>
class FastReader {
 public:
  FastReader(const FastTables& tables, const Fields& fields, const uint8_t* stream, Index size)
      : table_(tables.by_slot[fields.first_shape()]), lanes_(fields.lanes), reader_{stream, fields.units, size} {
    std::memcpy(states_, stream + fields.states, 4 * lanes_);
  }

  NOINLINE void read(const uint16_t* contexts, uint16_t* uppers, Index count) {
    const Index lanes = lanes_, whole = count / lanes * lanes;
    Reader reader = reader_;
    for (Index at = 0; at < whole; at += lanes) step<false>(reader, contexts + at, uppers + at, lanes);
    if (whole < count) step<true>(reader, contexts + whole, uppers + whole, count - whole);
    reader_ = reader;
  }

  bool finished() const {
    I wrong = {};
    for (Index v = 0; v < lanes_ / kWidth; ++v) wrong |= states_[v] != kLowestState;
    return reader_.at == reader_.size && !lanes_set(wrong);
  }

 private:
  // Decodes one element for each of the first `count` lanes. Only the last step of a part can be partial. Each stage has a loop of
  // its own: with short chains of dependent instructions, the core overlaps more vectors.
  template <bool Partial>
  INLINE void step(Reader& reader, const uint16_t* contexts, uint16_t* uppers, Index count) {
    alignas(32) uint16_t indices[kMaxFastLanes];
    find_slots(contexts, indices, uppers, count);
    asm("" : "+m"(indices));  // Makes the compiler read the indices back from memory, which beats extracting them.
    const bool escapes = pop_symbols<Partial>(indices, uppers, count);
    if (!Partial && reader.at + 2 * count <= reader.size)
      for (I* state = states_; state < states_ + count / kWidth; state += 2) state[0] = reader.refill<true>(state[0]), state[1] = reader.refill<true>(state[1]);
    else
      for (Index at = 0; at < count; at += kWidth) {
        I& state = states_[at / kWidth];
        const I active = lanes_before(count, at);  // An idle lane goes through the refill as a state that needs none.
        state = select(active, reader.refill(select(active, state, splat(kLowestState))), state);
      }
    prefetch_ahead(reader.data + least(reader.at, reader.size), 2 * count), prefetch_ahead(uppers, 2 * count);
    if (__builtin_expect(escapes, 0))
      for (Index at = 0; at < count; at += kWidth) {
        const I escaped = (fetch(table_, indices + at) < 0) & lanes_before(count, at);
        store_u16(uppers + at, select(escaped, reader.take(escaped), load_u16(uppers + at)));
      }
  }

  // Gives each lane's index into the table, and the upper bits that it would have with symbol 0.
  INLINE void find_slots(const uint16_t* contexts, uint16_t* indices, uint16_t* uppers, Index count) const {
    for (Index at = 0; at < count; at += 2 * kWidth) {
      const Halves low = low_halves(states_[at / kWidth], states_[at / kWidth + 1]), context = load_as<Halves>(contexts + at);
      store(indices + at, (low >> (S::kMiddleBits - 1) & kSlotField) | (context & uint16_t(~kSlotField)));
      store(uppers + at, context << S::kMiddleBits | (low & S::kMiddleMask));
    }
  }

  // Moves each lane's symbol from its state to its upper bits. Returns whether any was the escape.
  template <bool Partial>
  INLINE bool pop_symbols(const uint16_t* indices, uint16_t* uppers, Index count) {
    const int32_t* const table = table_;
    I any = {};
    for (Index at = 0; at < count; at += 2 * kWidth) {
      I symbols[2];
      UNROLL for (Index half = 0; half < 2; ++half) {
        const Index first = at + half * kWidth;
        I& state = states_[first / kWidth];
        const I owner = fetch(table, indices + first), active = lanes_before(count, first);
        const I popped = (owner >> 20 & (kFastSlots - 1)) * (I)((U)state >> S::kTakenBits) + (owner >> 10 & (kFastSlots - 1));
        state = Partial ? select(active, popped, state) : popped;
        any |= Partial ? owner & active : owner;
        symbols[half] = owner & S::kSymbolMask;
      }
      store(uppers + at, load_as<Halves>(uppers + at) + (low_halves(symbols[0], symbols[1]) << S::kMiddleBits));
    }
    return lanes_set(any);
  }

  const int32_t* const table_;
  const Index lanes_;
  Reader reader_;
  I states_[kMaxFastLanes / kWidth];
};
