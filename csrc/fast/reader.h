// The rANS decoder of a `fast` stream, a lane at a time. The other readers here have the same interface. Each reads
// nothing outside the stream and the tables, whatever the stream holds.

template <class S>
class FastReader {
 public:
  // The stream must reach `fields.units`.
  FastReader(const FastTables& tables, const Fields& fields, const uint8_t* stream, Index size)
      : table_(tables.by_slot[fields.first_shape()]), lanes_(fields.lanes), stream_(stream), at_(fields.units), size_(size) {
    std::memcpy(states_, stream + fields.states, 4 * lanes_);
  }

  // Decodes the upper bits of the next tile's elements. A reader may use both arrays up to the end of its last vector.
  NOINLINE void read(const uint16_t* contexts, uint16_t* uppers, Index count) {
    const int32_t* const table = table_;
    const uint8_t* const stream = stream_;
    const Index last = size_ - 2;
    Index at = at_;
    // Past the end it reads the last unit again, and `at` then shows the overrun.
    const auto unit = [&] { return load_as<uint16_t>(stream + least(at, last)); };
    for (Index first = 0; first < count; first += lanes_) {
      const Index lanes = least(lanes_, count - first);
      int32_t owners[kMaxFastLanes], any = 0;
      for (Index lane = 0; lane < lanes; ++lane) {
        const uint32_t state = states_[lane], context = contexts[first + lane];
        const int32_t owner = table[(state >> (S::kMiddleBits - 1) & kSlotField) | (context & ~kSlotField)];
        any |= owners[lane] = owner;
        store(uppers + first + lane, uint16_t((context + (owner & S::kSymbolMask)) << S::kMiddleBits | (state & S::kMiddleMask)));
        states_[lane] = (owner >> 20 & (kFastSlots - 1)) * (state >> S::kTakenBits) + (owner >> 10 & (kFastSlots - 1));
      }
      for (Index lane = 0; lane < lanes; ++lane) {
        const uint32_t state = states_[lane], hungry = -uint32_t(state < kLowestState);  // A branch would be mispredicted.
        states_[lane] = state ^ (((state << 16 | unit()) ^ state) & hungry), at += hungry & 2;
      }
      for (Index lane = 0; any < 0 && lane < lanes; ++lane)
        if (owners[lane] < 0) store(uppers + first + lane, unit()), at += 2;
    }
    at_ = at;
  }

  // Whether the stream ended as it should.
  bool finished() const {
    bool right = at_ == size_;
    for (Index lane = 0; lane < lanes_; ++lane) right &= states_[lane] == kLowestState;
    return right;
  }

 private:
  const int32_t* const table_;
  const Index lanes_;
  const uint8_t* const stream_;
  Index at_;
  const Index size_;
  uint32_t states_[kMaxFastLanes];
};
