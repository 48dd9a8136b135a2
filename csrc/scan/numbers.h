// Entropy-codes a scan's whole numbers, a block at a time, as kvdelta/kernels/reference/scan.py specifies. A number's
// "level" is the logarithm of its expected magnitude, in quarters of an octave. `Vectors` of rANS states take turns.

constexpr int kMostShift = 12, kSlotShift = kSlotBits - kScanSlotBits;
constexpr int32_t kEscapeNumber = kScanSymbols / 2 - 1, kEscapeStart = kSlots - (1 << kSlotShift);

// Returns how many low bits of each number are stored as they are.
INLINE I shift_of(I level) { return max((level - (kScanTables - 4)) >> 2, I{}); }
INLINE I half_of(I shift) { return shift_left(splat(1), shift) >> 1; }

template <int Vectors>
class NumberReader {
 public:
  static constexpr bool kWrites = false;

  NumberReader(const ScanTables& tables, const ScanPart& part) : by_slot_(tables.by_slot), words_{part.stream, sizeof states_, part.size} {
    std::memset(states_, 0, sizeof states_);
    if (part.size) std::memcpy(states_, part.stream, least(part.size, sizeof states_));
  }

  INLINE void transfer(const I* levels, I* numbers) {
    UNROLL for (int first = 0; first < kParts; first += Vectors) {
      I unusual = {};
      UNROLL for (int i = 0; i < Vectors; ++i) {
        const I level = levels[first + i], table = min(level, (level & 3) + (kScanTables - 4)), slot = states_[i] & (kSlots - 1);
        const I entry = lookup(by_slot_, table << kScanSlotBits | slot >> kSlotShift);
        const I slots = entry >> (12 - kSlotShift) & (0xfff << kSlotShift), start = (entry & 0x7ff) << kSlotShift;
        states_[i] = words_.refill(slots * (I)((U)states_[i] >> kSlotBits) + (slot - start));
        numbers[first + i] = entry >> 24;
        unusual |= (level != table) | (numbers[first + i] == kEscapeNumber);
      }
      if (!lanes_set(unusual)) continue;
      UNROLL for (int i = 0; i < Vectors; ++i) {
        const I escaped = numbers[first + i] == kEscapeNumber, shift = shift_of(levels[first + i]), count = select(escaped, splat(16), shift);
        const I high = select(escaped, splat(-32768), shift_left(numbers[first + i], shift) - half_of(shift));
        numbers[first + i] = high + shift_right(states_[i] & 0xffff, 16 - count);
        states_[i] = words_.refill(pop_bits(states_[i], count));
      }
    }
  }

  // Returns whether the stream ended as it should.
  INLINE bool finish() const {
    I wrong = {};
    UNROLL for (int i = 0; i < Vectors; ++i) wrong |= states_[i] != kLowestState;
    return !lanes_set(wrong) && words_.at == words_.size;
  }

 private:
  const int32_t* by_slot_;
  I states_[Vectors];
  Reader words_;
};

// rANS is last in, first out. So this class notes each number with its level, and `finish` codes them backwards.
template <int Vectors>
class NumberWriter {
 public:
  static constexpr bool kWrites = true;

  NumberWriter(const ScanTables& tables, ScanPart& part, I* notes) : by_symbol_(tables.by_symbol), part_(part), notes_(notes), next_(notes) {}

  INLINE void transfer(const I* levels, const I* numbers) {
    UNROLL for (int i = 0; i < kParts; ++i) *next_++ = numbers[i] * 256 + levels[i];
  }

  INLINE bool finish() { return write(by_symbol_, notes_, next_, part_), true; }

 private:
  static NOINLINE void write(const int32_t* by_symbol, const I* first, const I* last, ScanPart& part) {
    uint8_t* const end = part.stream + part.size;
    Writer words{end};
    I states[Vectors];
    UNROLL for (int i = 0; i < Vectors; ++i) states[i] = splat(kLowestState);
    while (last != first) {
      last -= Vectors;
      I entries[Vectors], unusual = {};
      UNROLL for (int i = 0; i < Vectors; ++i) {
        const I level = last[i] & 255, shift = shift_of(level), high = ((last[i] >> 8) + half_of(shift)) >> shift;
        entries[i] = lookup(by_symbol, (level - 4 * shift) * kScanSymbols + clamp(high + kScanSymbols / 2, I{}, splat(kScanSymbols - 1)));
        unusual |= (shift > 0) | ((entries[i] & 0xffff) == kEscapeStart);
      }
      if (lanes_set(unusual))
        UNROLL for (int i = Vectors - 1; i >= 0; --i) {
          const I escaped = (entries[i] & 0xffff) == kEscapeStart, shift = shift_of(last[i] & 255), count = select(escaped, splat(16), shift);
          const I raised = (last[i] >> 8) + select(escaped, splat(32768), half_of(shift));
          states[i] = words.push_bits(states[i], shift_left(raised, 16 - count) & 0xffff, count);
        }
      UNROLL for (int i = Vectors - 1; i >= 0; --i) states[i] = words.push(states[i], entries[i] & 0xffff, entries[i] >> 16);
    }
    part.stream = words.end - sizeof states, part.size = end - part.stream;
    std::memcpy(part.stream, states, sizeof states);
  }

  const int32_t* by_symbol_;
  ScanPart& part_;
  I *notes_, *next_;
};
