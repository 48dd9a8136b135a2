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

  // Gives the contexts of the next tile, and of those after it until the next call. The array holds a whole tile.
  void expect(const uint16_t* contexts) { contexts_ = contexts; }

  // Decodes the upper bits of the next tile's elements. A reader may use both arrays up to the end of its last vector. Given
  // running sums, it may also advance them by up to `count` elements.
  NOINLINE void read(uint16_t* uppers, Index count, RunningSums*) {
    const uint16_t* const contexts = contexts_;
    const int32_t* const table = table_;
    const uint8_t* const stream = stream_;
    const Index last = size_ - 2;
    Index at = at_;
    // Past the end it reads the last unit again, and `at` then shows the overrun.
    const auto unit = [&] { return load_as<uint16_t>(stream + least(at, last)); };
    for (Index first = 0; first < count; first += lanes_) {
      const Index lanes = least(lanes_, count - first);
      int16_t symbols[kMaxFastLanes];  // They are sign-extended, so the escape is -1.
      bool escapes = false;
      for (Index lane = 0; lane < lanes; ++lane) {
        const uint32_t state = states_[lane], context = contexts[first + lane];
        const int32_t owner = table[table_of(context) << kFastSlotBits | (state >> S::kMiddleBits & (kFastSlots - 1))];
        escapes |= (symbols[lane] = int16_t(owner) >> kFastSlotBits) == -1;
        store(uppers + first + lane, uint16_t((context + (symbols[lane] & S::kSymbolMask)) << S::kMiddleBits | (state & S::kMiddleMask)));
        states_[lane] = (owner & (kFastSlots - 1)) * (state >> S::kTakenBits) + (owner >> 16);
      }
      for (Index lane = 0; lane < lanes; ++lane) {
        const uint32_t state = states_[lane], hungry = -uint32_t(state < kLowestState);  // A branch would be mispredicted.
        states_[lane] = state ^ (((state << 16 | unit()) ^ state) & hungry), at += hungry & 2;
      }
      for (Index lane = 0; escapes && lane < lanes; ++lane)
        if (symbols[lane] == -1) store(uppers + first + lane, unit()), at += 2;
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
  const uint16_t* contexts_ = nullptr;
  const Index lanes_;
  const uint8_t* const stream_;
  Index at_;
  const Index size_;
  uint32_t states_[kMaxFastLanes];
};
