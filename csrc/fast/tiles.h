// A part's elements are coded a tile at a time, from dense arrays, so that the rANS loops see whole vectors whatever the
// part's shape and strides. This finds a tile's elements, and their contexts.

constexpr Index kTileElements = 1024;  // A multiple of every count of lanes, and small enough to stay in L1 with the tables.

// An element's context is all that the coder knows of it beforehand. Bits 0 to 9 are its origin, the top that symbol 0
// stands for, whose lowest bit is the expected level's parity. Bits 11 and 12 are its shape. Bit 10 is clear, to catch
// the carry when a row's offset is added.
constexpr int kOriginMask = 1023, kShapeShift = 11, kExpectedStep = 20;

// Returns twice a context's shape, plus its parity.
template <class V>
INLINE V table_of(V context) { return context >> (kShapeShift - 1) | (context & 1); }

// A tile is the `count` elements from `first` on, in the order [heads, rows, dim].
template <class S>
class Tiles {
 public:
  // It reads the side information in the part's stream. Any bytes there give valid contexts.
  Tiles(const Part& part, const Fields& fields)
      : part_(part), each_head_(part.rows * part.elements.width), rows_(fields.by_row ? part.stream + fields.rows : nullptr),
        is_periodic_(!rows_ && kTileElements % part.elements.width == 0), columns_(part.elements.heads * part.elements.width) {
    for (Index head = 0, i = 0; head < part.elements.heads; ++head) {
      const int origin = load_as<uint16_t>(part.stream + Fields::kHeads + 2 * head) - kExpectedStep;
      for (const Index stop = i + part.elements.width; i < stop; ++i) {
        const int byte = fields.by_column ? part.stream[fields.columns + i] : 16;
        columns_[i] = (byte >> 5 & 3) << kShapeShift | ((origin + (byte >> 7 << S::kLevelBits) + (byte & 31) - 16) & kOriginMask);
      }
    }
  }

  // Whether this tile is whole, and has the same contexts as the one before it. False just past the part's end.
  bool repeats(Index first) const {
    const Index within = uint32_t(first) % uint32_t(each_head_);
    return is_periodic_ && within >= kTileElements && within + kTileElements <= each_head_;
  }

  NOINLINE void load_contexts(Index first, Index count, uint16_t* __restrict contexts) const {
    each_row(first, count, [&](Index head, Index row, Index column, Index at, Index run) {
      const uint16_t* const columns = columns_ + head * part_.elements.width + column;
      const uint16_t offset = rows_ ? (rows_[head * part_.rows + row] - 128) & kOriginMask : 0;
      for (Index i = 0; i < run; ++i) contexts[at + i] = uint16_t(columns[i] + offset) & ~(kOriginMask + 1);
    });
  }

  // Returns the address of the tile's elements if they are in one head and contiguous, and otherwise null.
  uint8_t* dense(Index first, Index count) const {
    const Index head = uint32_t(first) / uint32_t(each_head_), within = first - head * each_head_;
    const bool gaps = part_.elements.token_stride != part_.elements.width * kSize || within + count > each_head_;
    return gaps ? nullptr : part_.row(head, 0) + within * kSize;
  }

  // Calls `visit(elements, at, run)` for each `run` elements that follow each other in memory, after `at` others of the tile.
  template <class Visit>
  INLINE void each_run(Index first, Index count, Visit visit) const {
    if (uint8_t* elements = dense(first, count)) return visit(elements, 0, count);
    each_row(first, count, [&](Index head, Index row, Index column, Index at, Index run) { visit(part_.row(head, row) + column * kSize, at, run); });
  }

 private:
  static constexpr Index kSize = sizeof(typename S::Element);

  template <class Visit>
  INLINE void each_row(Index first, Index count, Visit visit) const {
    const Index rows = part_.rows, width = part_.elements.width;
    Index head = first / each_head_, row = first / width % rows, column = first % width;
    for (Index at = 0; at < count; at += width - column, column = 0) {
      visit(head, row, column, at, least(width - column, count - at));
      if (++row == rows) row = 0, ++head;
    }
  }

  const Part part_;
  const Index each_head_;
  const uint8_t* const rows_;
  const bool is_periodic_;    // Within a head, contexts repeat from tile to tile.
  Buffer<uint16_t> columns_;  // Each column's context, before a row's offset.
};
