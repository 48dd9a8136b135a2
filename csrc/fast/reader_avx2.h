// The decoder of reader.h for AVX2.

// Lane i takes table[index[i]]. Separate loads are twice as quick as a gather where microcode guards gathers against
// the Downfall leak.
INLINE I fetch(const int32_t* table, I index) {
  alignas(64) uint32_t at[kWidth];
  store(at, index);
  asm("" : "+m"(at));  // Makes the compiler read the indices back from memory, which beats extracting them.
#define ENTRY(lane) table[at[lane]]
  return I{EACH_LANE(ENTRY)};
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
  // One element for each of the first `count` lanes. Only the last step of a part can be partial.
  template <bool Partial>
  INLINE void step(Reader& reader, const uint16_t* contexts, uint16_t* uppers, Index count) {
    const int32_t* const table = table_;
    const Index vectors = (count + kWidth - 1) / kWidth;
    I owners[kMaxFastLanes / kWidth], any = {};
    for (Index v = 0; v < vectors; ++v) {
      owners[v] = fetch(table, (states_[v] >> (S::kMiddleBits - 1) & kSlotField) | (load_u16(contexts + v * kWidth) & ~kSlotField));
      if (Partial) owners[v] &= lanes_before(count, v * kWidth);
      any |= owners[v];
    }
    for (Index v = 0; v < vectors; ++v) {
      const I state = states_[v], owner = owners[v], active = lanes_before(count, v * kWidth);
      const I top = load_u16(contexts + v * kWidth) + (owner & S::kSymbolMask);
      store_u16(uppers + v * kWidth, (top << S::kMiddleBits | (state & S::kMiddleMask)) & 0xffff);
      const I rest = (I)((U)state >> S::kTakenBits);
      const I popped = (owner >> 20 & (kFastSlots - 1)) * rest + (owner >> 10 & (kFastSlots - 1));
      // An idle lane goes through the refill as a state that needs none.
      states_[v] = Partial ? select(active, reader.refill(select(active, popped, splat(kLowestState))), state) : reader.refill(popped);
    }
    prefetch_ahead(reader.data + least(reader.at, reader.size), 2 * count), prefetch_ahead(uppers, 2 * count);
    if (__builtin_expect(lanes_set(any), 0))
      for (Index v = 0; v < vectors; ++v) {
        const I escaped = owners[v] < 0;
        store_u16(uppers + v * kWidth, select(escaped, reader.take(escaped), load_u16(uppers + v * kWidth)));
      }
  }

  const int32_t* const table_;
  const Index lanes_;
  Reader reader_;
  I states_[kMaxFastLanes / kWidth];
};
