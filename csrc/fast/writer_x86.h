// The encoder of writer.h, a vector at a time.

template <class S>
class FastWriter {
 public:
  FastWriter(Index lanes, uint8_t* end) : lanes_(lanes), writer_{end} {
    for (I& state : states_) state = splat(kLowestState);
  }

  NOINLINE void write(const uint16_t* uppers, const int32_t* ranges, Index count) {
    const Index lanes = lanes_, whole = count / lanes * lanes;
    Writer writer = writer_;
    if (whole < count) step<true>(writer, uppers + whole, ranges + whole, count - whole);
    for (Index at = whole - lanes; at >= 0; at -= lanes) step<false>(writer, uppers + at, ranges + at, lanes);
    writer_ = writer;
  }

  const void* states() const { return states_; }
  const uint8_t* units() const { return writer_.end; }

 private:
  // Encodes one element for each of the first `count` lanes. Only the last step of a part can be partial.
  template <bool Partial>
  INLINE void step(Writer& writer, const uint16_t* uppers, const int32_t* ranges, Index count) {
    const Index last = (count - 1) / kWidth * kWidth;
    const auto active = [count](Index at) { return Partial ? lanes_before(count, at) : splat(-1); };
    I any = {};
    for (Index at = last; at >= 0; at -= kWidth) any |= load(ranges + at);
    if (__builtin_expect(lanes_set(any), 0))
      for (Index at = last; at >= 0; at -= kWidth) writer.drain(load_u16(uppers + at), (load(ranges + at) < 0) & active(at));
    for (Index at = last; at >= 0; at -= kWidth) {
      const I range = load(ranges + at), frequency = range >> 16 & (kFastSlots - 1), before = states_[size_t(at) / kWidth];
      const I full = (I)((U)before >> (32 - S::kTakenBits)) >= frequency;
      const I state = writer.drain(before, Partial ? full & active(at) : full);
      // The quotient is below 2^21. Three roundings change it by under 3 parts in 2^24, and the numerator takes off 4,
      // so the estimate is right or one too low.
      const I quotient = __builtin_convertvector(to_float(state) * ((1.0f - 0x1p-22f) / to_float(frequency)), I);
      const I rest = state - quotient * frequency, coded = (quotient << kFastSlotBits) + (range & 0xffff) + rest;
      const I exact = select(rest >= frequency, coded + (kFastSlots - frequency), coded);
      const I pushed = (I)((U)exact << S::kMiddleBits) | (load_u16(uppers + at) & S::kMiddleMask);
      states_[size_t(at) / kWidth] = Partial ? select(active(at), pushed, before) : pushed;
    }
  }

  const Index lanes_;
  Writer writer_;
  I states_[kMaxFastLanes / kWidth];
};
