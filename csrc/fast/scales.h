// Measures a `fast` stream's side information: the level to expect of each head, and how its columns and rows differ.
// kvdelta/kernels/reference/scales.py specifies it.

// The encoder's choice of side information. Means are in 16ths of a level, and leave out level 0.
template <class S>
class Survey {
 public:
  explicit Survey(const Part& part)
      : part_(part), heads_(2 * part.elements.heads), columns_(part.elements.heads * part.elements.width), rows_(part.elements.heads * part.rows) {
    Buffer<uint32_t> by_column(3 * part.elements.width), by_row(2 * part.rows);
    for (Index head = 0; head < part.elements.heads; ++head) {
      by_column.clear();
      add_up(head, by_column, by_column + part.elements.width, by_column + 2 * part.elements.width, by_row);
      describe(head, by_column, by_column + part.elements.width, by_column + 2 * part.elements.width, by_row);
    }
  }

  int flags() const {
    const bool by_column = part_.rows >= kAlwaysByColumn || pays(column_spread_, part_.elements.width, part_.rows);
    return by_column * kByColumn | pays(row_spread_, part_.rows, part_.elements.width) * kByRow;
  }

  void write(const Fields& fields, uint8_t* stream) const {
    std::memcpy(stream + Fields::kHeads, heads_, fields.columns - Fields::kHeads);
    std::memcpy(stream + fields.columns, columns_, fields.rows - fields.columns);
    std::memcpy(stream + fields.rows, rows_, fields.low - fields.rows);
  }

 private:
  static constexpr Index kMinShared = 8, kMinSpread = 1 << 15, kAlwaysByColumn = 64;

  static INLINE Index whole(Index sixteenths) { return (sixteenths + 8) >> 4; }
  static INLINE Index mean(uint64_t sum, uint64_t count, Index otherwise) { return count ? 16 * sum / count : otherwise; }

  bool pays(Index spread, Index each_head, Index shared) const {
    return shared >= kMinShared && shared * spread > kMinSpread * part_.elements.heads * each_head;
  }

  // `by_row` takes each row's sum of levels, and then its count of those above 0.
  void add_up(Index head, uint32_t* __restrict sums, uint32_t* __restrict counts, uint32_t* __restrict negatives,
              uint32_t* __restrict by_row) const {
    const Index width = part_.elements.width;
    for (Index r = 0; r < part_.rows; ++r) {
      const uint8_t* row = part_.row(head, r);
      prefetch_ahead(row, width * sizeof(typename S::Element));
      uint32_t sum = 0, count = 0;
      for (Index i = 0; i < width; ++i) {
        const uint32_t top = S::upper(row, i) >> S::kMiddleBits, level = top & S::kLevelMask;
        sums[i] += level, counts[i] += level > 0, negatives[i] += top >> S::kLevelBits;
        sum += level, count += level > 0;
      }
      by_row[2 * r] = sum, by_row[2 * r + 1] = count;
    }
  }

  void describe(Index head, const uint32_t* sums, const uint32_t* counts, const uint32_t* negatives, const uint32_t* by_row) {
    const Index rows = part_.rows, width = part_.elements.width;
    uint64_t sum = 0, count = 0;
    for (Index i = 0; i < width; ++i) sum += sums[i], count += counts[i];
    const Index centre = mean(sum, count, 0);
    store(heads_ + 2 * head, uint16_t(whole(centre)));
    for (Index i = 0; i < width; ++i) {
      const Index column = mean(sums[i], counts[i], centre), negative = negatives[i], rarer = 64 * least(negative, rows - negative);
      const int shape = (rarer < 21 * rows) + (rarer < 8 * rows) + (rarer < rows);
      columns_[head * width + i] = (2 * negative > rows) << 7 | shape << 5 | least(most(whole(column) - whole(centre) + 16, 0), 31);
      column_spread_ += (column - centre) * (column - centre);
    }
    for (Index r = 0; r < rows; ++r) {
      const Index offset = mean(by_row[2 * r], by_row[2 * r + 1], centre) - centre;
      rows_[head * rows + r] = least(most(whole(offset) + 128, 0), 255);
      row_spread_ += offset * offset;
    }
  }

  const Part& part_;
  Buffer<uint8_t> heads_, columns_, rows_;
  Index column_spread_ = 0, row_spread_ = 0;  // Sums of squared offsets.
};
