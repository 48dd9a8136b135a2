// Converts floating-point elements, which are passed as bit patterns, into rANS symbols and back, as
// kvdelta/kernels/reference/elements.py specifies. docs/format.md explains cells, fine bits and escapes.

constexpr int32_t kSlots = 1 << kSlotBits;

INLINE I top_bit(I x) { return ((I)to_float(x) >> 23) - 127; }  // For x below 2^24. Zero gives -127.
INLINE F two_to(I n) { return (F)((U)(n + 127) << 23); }

// The cells around an element's mean: they are 2^exponent wide, and `origin` is the cell of symbol 0.
struct Grid { I exponent, origin, table; };

// What codes one element: the slots of its symbol, and then the fine bits within its cell.
struct Symbol { I start, frequency, bits, count, escaped; };

template <int Bytes, int Exponent, int Mantissa, int Tail>
struct ElementFormat {
  static constexpr int kBytes = Bytes, kTail = Tail;
  static constexpr int kSign = Exponent + Mantissa;
  static constexpr int kFinest = 2 - (1 << (Exponent - 1)) - Mantissa;  // A subnormal's last place is 2^kFinest.

  // An element's magnitude is significand * 2^place. Infinities and NaNs read as large numbers.
  static INLINE void split(I head, I& significand, I& place) {
    const I size = head & ((1 << kSign) - 1), steps = max((size >> Mantissa) - 1, I{});
    significand = size - (steps << Mantissa);
    place = steps + kFinest;
  }

  static INLINE F value(I element) {
    if (Exponent == 8) return clean((F)((U)element << (32 - 8 * Bytes)));
    I significand, place;
    split(element, significand, place);
    return (F)((U)(to_float(significand) * two_to(place)) | (U)element >> kSign << 31);
  }

  // Returns the nearest element, with ties to even, or the largest finite element if the value is beyond it.
  static INLINE I round(F x) {
    if (Tail) return (I)x;
    constexpr int kLargest = ((1 << kSign) - 1) - (Exponent == 4 ? 1 : 1 << Mantissa), kDropped = 23 - Mantissa;
    const I size = (I)magnitude(x), rebased = size - ((127 + kFinest + Mantissa - 1) << 23);
    I head = (rebased + (1 << (kDropped - 1)) - 1 + (rebased >> kDropped & 1)) >> kDropped;
    if (Exponent < 8) head = select(rebased < 1 << 23, nearest(min((F)size * two_to(splat(-kFinest)), splat(0x1p20f))), head);
    return min(head, splat(kLargest)) | (I)((U)x >> 31 << kSign);
  }

  static INLINE Grid grid(F mean, F variance) {
    // An element stands for the reals that round to it, but its cell is found by truncation. Adding half a unit in the
    // last place to the mean makes up for that.
    mean = clean(mean);
    F size = magnitude(mean);
    constexpr int kLeastHalf = (kFinest > -100 ? kFinest : -100) - 1;
    if (!Tail) size += (F)max(((I)size & 0x7f800000) - ((Mantissa + 1) << 23), splat((kLeastHalf + 127) << 23));
    // These are the variance's bits, moved so that the top byte is the exponent that it asks for and the next two bits are its table.
    const I level = (I)clamp(variance, splat(0x1p-80f), splat(0x1p60f)) - ((254 + 8) << 22);
    const I exponent = max(max(level >> 24, ((I)size >> 23) - (127 + 13)), splat(kFinest - 14 + Mantissa));
    const I centre = nearest((F)((I)size | ((I)mean & INT32_MIN)) * (F)((127 - exponent) << 23));
    return {exponent, centre - kCells / 2, level >> 22 & 3};
  }

  // Returns the slots of cells [first, first + last_offset]: one cell, or all the cells that one wide element spans.
  static INLINE void slots(const Grid& g, I first, I last_offset, const int32_t* cumulative, Symbol& s) {
    const I base = g.table << 8, low = first - g.origin;
    s.start = lookup(cumulative, base + clamp(low, I{}, splat(kCells)));
    s.frequency = lookup(cumulative, base + clamp(low + last_offset + 1, I{}, splat(kCells))) - s.start;
  }

  static INLINE void escape(const Grid& g, const int32_t* cumulative, Symbol& s) {
    if (__builtin_expect(!lanes_set(s.escaped), 1)) return;
    const I start = lookup(cumulative, (g.table << 8) + kCells);
    s.start = select(s.escaped, start, s.start);
    s.frequency = select(s.escaped, kSlots - start, s.frequency);
  }

  static INLINE Symbol describe(const Grid& g, I element, const int32_t* cumulative) {
    const I head = (I)((U)element >> Tail), negative = -(head >> kSign);
    I significand, place;
    split(head, significand, place);
    const I wanted = place - g.exponent + 16, shift = clamp(wanted, I{}, splat(30 - Mantissa));
    const I position = shift_left(significand, shift), spanned = shift_left(splat(1), max(shift - 16, I{})) - 1;
    Symbol s;
    slots(g, ((position >> 16) ^ negative) & ~spanned, spanned, cumulative, s);
    s.escaped = (wanted != shift) | (s.frequency == 0);
    escape(g, cumulative, s);
    s.bits = position & 0xffff & ~s.escaped;
    s.count = max(16 - shift, I{}) & ~s.escaped;
    return s;
  }

  // The result is negative in the lanes whose element spans several cells.
  static INLINE I wide(const Grid& g, I cell) { return ((2 << Mantissa) - 1 - (cell ^ (cell >> 31))) | (g.exponent - kFinest); }

  // Decoding, first step: from the symbol that owns a slot, find all the slots of its element.
  static INLINE Symbol find(const Grid& g, I symbol, const Layer& layer) {
    const I cell = g.origin + symbol;
    Symbol s;
    s.escaped = symbol == kCells;
    if (!lanes_set(wide(g, cell))) {  // One look-up will do.
      const I range = lookup(layer.ranges, (g.table << 8) + symbol);
      s.start = range & 0xffff, s.frequency = range >> 16;
      return s;
    }
    const I shift = max(top_bit(cell ^ (cell >> 31)) - Mantissa, max(kFinest - g.exponent, I{}));
    const I spanned = shift_left(splat(1), shift) - 1;
    slots(g, cell & ~spanned, spanned, layer.cumulative, s);
    escape(g, layer.cumulative, s);
    return s;
  }

  // Decoding, second step: build the element, without its tail, from its cell and the next 16 bits of the state.
  // `count` is set to how many of those bits belonged to it.
  static INLINE I assemble(const Grid& g, I cell, I bits, I& count) {
    const I negative = cell >> 31, position = (cell ^ negative) << 16 | bits, finest = kFinest - g.exponent + 16;
    const I top = top_bit(position & ~(position >> 1));  // With the bit below it cleared, rounding cannot reach the top bit.
    const I shift = max(top - Mantissa, max(finest, I{}));
    count = max(16 - shift, I{});
    const I head = shift_right(position, shift) + ((shift - finest) << Mantissa);
    return (head & ((1 << kSign) - 1)) | (negative & (1 << kSign));
  }
};

// Calls `use` with the ElementFormat that `f` describes.
template <class Use>
void with_format(Format f, Use use) {
  if (f.bytes == 2 && f.exponent == 8) use(ElementFormat<2, 8, 7, 0>{});
  if (f.bytes == 2 && f.exponent == 5) use(ElementFormat<2, 5, 10, 0>{});
  if (f.bytes == 4 && f.exponent == 8) use(ElementFormat<4, 8, 10, 13>{});
  if (f.bytes == 1 && f.exponent == 4) use(ElementFormat<1, 4, 3, 0>{});
  if (f.bytes == 1 && f.exponent == 5) use(ElementFormat<1, 5, 2, 0>{});
}

// The kBlock channels of a block, wherever they lie among a layer's keys and values.
template <int Bytes>
class BlockElements {
 public:
  I active[kParts];
  bool dense = true;  // Every lane is active, and each vector's lanes are neighbours in memory.

  BlockElements(const Chunk& c, const int32_t* channels) {
    const Index key_channels = c.keys.heads * c.keys.width;
    for (int lane = 0; lane < kBlock; ++lane) {
      const bool is_key = channels[lane] < key_channels, used = channels[lane] >= 0;
      const Elements& w = is_key ? c.keys : c.values;
      const Index channel = is_key ? channels[lane] : channels[lane] - key_channels;
      at_[lane] = used ? w.data + channel / w.width * w.head_stride + channel % w.width * Bytes : nullptr;
      stride_[lane] = w.token_stride;
      active[lane / kWidth][lane % kWidth] = -used;
      const bool follows = lane % kWidth == 0 || (run_[lane / kWidth] && at_[lane] == at_[lane - 1] + Bytes && stride_[lane] == stride_[lane - 1]);
      dense &= run_[lane / kWidth] = used && follows;
    }
  }

  // With `Dense`, these methods assume that `dense` is true, and skip the checks for single lanes.
  template <bool Dense>
  INLINE I mask(int part) const { return Dense ? splat(-1) : active[part]; }

  template <bool Dense = false>
  INLINE I read(int part, Index token) const {
    if (Dense || run_[part]) {
      const uint8_t* from = address(kWidth * part, token);
      return Bytes == 2 ? load_u16(from) : __builtin_convertvector(load_as<Run>(from), I);
    }
    I elements = {};
    for (int i = 0; i < kWidth; ++i)
      if (at_[kWidth * part + i]) elements[i] = load_as<Element>(address(kWidth * part + i, token));
    return elements;
  }

  template <bool Dense = false>
  INLINE void write(int part, Index token, I elements) const {
    if (Dense || run_[part]) {
      uint8_t* to = address(kWidth * part, token);
      return Bytes == 2 ? store_u16(to, elements) : store(to, __builtin_convertvector(elements, Run));
    }
    for (int i = 0; i < kWidth; ++i)
      if (at_[kWidth * part + i]) store(address(kWidth * part + i, token), Element(elements[i]));
  }

  INLINE void prefetch(Index token) const {
    if (dense) __builtin_prefetch(address(0, token)), __builtin_prefetch(address(kBlock / 2, token));
  }

 private:
  using Element = std::conditional_t<Bytes == 1, uint8_t, std::conditional_t<Bytes == 2, uint16_t, uint32_t>>;
  typedef Element Run __attribute__((vector_size(kWidth * Bytes)));

  INLINE uint8_t* address(int lane, Index token) const { return at_[lane] + token * stride_[lane]; }

  uint8_t* at_[kBlock];
  Index stride_[kBlock];
  bool run_[kParts];  // This vector's lanes are neighbours in memory.
};
