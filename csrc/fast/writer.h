// The rANS encoder of a `fast` stream, a lane at a time. writer_x86.h has the same interface.

template <class S>
class FastWriter {
 public:
  // Units go backwards from `end`. A writer may overwrite the 32 bytes before them.
  FastWriter(Index lanes, uint8_t* end) : lanes_(lanes), units_(end) {
    for (uint32_t& state : states_) state = kLowestState;
  }

  // Encodes a tile, given each element's entry of `FastTables::by_symbol`. Tiles come from the last to the first. A writer
  // may use both arrays up to the next multiple of 32 elements.
  NOINLINE void write(const uint16_t* uppers, const int32_t* ranges, Index count) {
    uint8_t* units = units_;
    for (Index first = (count - 1) / lanes_ * lanes_; first >= 0; first -= lanes_) {
      const Index lanes = least(lanes_, count - first);
      int32_t any = 0;
      for (Index lane = 0; lane < lanes; ++lane) any |= ranges[first + lane];
      for (Index lane = lanes - 1; any < 0 && lane >= 0; --lane)
        if (ranges[first + lane] < 0) store(units -= 2, uppers[first + lane]);
      for (Index lane = lanes - 1; lane >= 0; --lane) {
        const uint32_t range = ranges[first + lane], frequency = range >> 16 & (kFastSlots - 1), before = states_[lane];
        const uint32_t full = before >> (32 - S::kTakenBits) >= frequency, state = before >> 16 * full;
        store(units - 2, uint16_t(before)), units -= 2 * full;  // A branch would be mispredicted.
        const uint32_t coded = (state / frequency << kFastSlotBits) + state % frequency + (range & 0xffff);
        states_[lane] = coded << S::kMiddleBits | (uppers[first + lane] & S::kMiddleMask);
      }
    }
    units_ = units;
  }

  const void* states() const { return states_; }
  const uint8_t* units() const { return units_; }

 private:
  const Index lanes_;
  uint8_t* units_;
  uint32_t states_[kMaxFastLanes];
};
