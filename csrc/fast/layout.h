// The layout of a `fast` stream and of its elements. kvdelta/kernels/fast.py explains the terms and the constants.

constexpr int kByColumn = 8, kByRow = 16;  // Flags in a stream's first byte.
constexpr Index kMinFastLanes = 16, kMaxFastLanes = 256, kElementsPerLane = 384;
constexpr int kFastSlots = 1 << kFastSlotBits;

// How the elements of one format divide into a top, middle bits and low bytes. The first two make the element's upper bits.
template <class Unsigned, int Exponent>
struct Split {
  using Element = Unsigned;
  using Upper = std::conditional_t<Exponent == 8, uint16_t, uint8_t>;
  static constexpr int kLevelBits = Exponent + 1, kMiddleBits = 8 * sizeof(Upper) - kLevelBits - 1;
  static constexpr int kLowBytes = sizeof(Element) - sizeof(Upper);
  static constexpr int kLevelMask = (1 << kLevelBits) - 1, kMiddleMask = (1 << kMiddleBits) - 1;
  static constexpr int kTakenBits = kFastSlotBits + kMiddleBits;      // What decoding an element reads of a state.
  static constexpr int kSymbolMask = (kSteps - 1) | 1 << kLevelBits;  // Makes a sign-extended symbol a top.
  using Low = std::conditional_t<kLowBytes == 2, uint16_t, uint8_t>;

  static INLINE Element element(const uint8_t* row, Index i) { return load_as<Element>(row + i * sizeof(Element)); }
  static INLINE uint16_t upper(const uint8_t* row, Index i) { return element(row, i) >> 8 * kLowBytes; }
};

// Where the fields of a coded stream start, which follows from its first byte and its part's shape.
struct Fields {
  static constexpr Index kHeads = 1;

  Fields(const Part& part, int first_byte, int low_bytes)
      : by_column(first_byte & kByColumn), by_row(first_byte & kByRow), lanes(8 << (first_byte & 7)),
        columns(kHeads + 2 * part.elements.heads), rows(columns + by_column * part.elements.heads * part.elements.width),
        low(rows + by_row * part.elements.heads * part.rows), states(low + low_bytes * part.count()), units(states + 4 * lanes) {}

  // The shape that a context's shape of 0 stands for. Without bytes for columns, every element has the last, mixed one.
  int first_shape() const { return by_column ? 0 : kShapes - 1; }

  bool by_column, by_row;
  Index lanes, columns, rows, low, states, units;
};
