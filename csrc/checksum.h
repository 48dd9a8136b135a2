// The two sums of hashed elements behind a digest of rows. kvdelta/kernels/reference/checksum.py specifies them.

constexpr uint32_t kPerToken = 0x9e3779b1, kPerChannel = 0x85ebca77;

// A hash in two halves, so that other work can go between them.
template <class V>
INLINE V begin_hash(V x) { return x = (x ^ x >> 16) * 0x7feb352du, (x ^ x >> 15) * 0x846ca68bu; }
template <class V>
INLINE void add_begun(V x, V& first, V& second) { x ^= x >> 16, first += x, second += x * (x >> 15 | 1); }

template <class V>
INLINE void add_hashes(V x, V& first, V& second) { add_begun(begin_hash(x), first, second); }

template <class Element>
void sum_rows(const Elements& elements, Index start, Index stop, Index position, uint32_t* sums) {
  typedef Element Run __attribute__((vector_size(kWidth * sizeof(Element))));
  U first = {}, second = {};
  for (Index head = 0; head < elements.heads; ++head)
    for (Index t = start; t < stop; ++t) {
      const uint8_t* row = elements.data + head * elements.head_stride + t * elements.token_stride;
      uint32_t key = uint32_t(position + t) * kPerToken + uint32_t(head * elements.width) * kPerChannel;
      prefetch_ahead(row, elements.width * sizeof(Element));
      Index i = 0;
      for (U keys = (U)kLane * kPerChannel + key; i + kWidth <= elements.width; i += kWidth, keys += kWidth * kPerChannel) {
        const uint8_t* from = row + i * sizeof(Element);
        const U x = sizeof(Element) == 2 ? (U)load_u16(from) : __builtin_convertvector(load_as<Run>(from), U);
        add_hashes(x + keys, first, second);
      }
      for (key += uint32_t(i) * kPerChannel; i < elements.width; ++i, key += kPerChannel) add_hashes(load_as<Element>(row + i * sizeof(Element)) + key, sums[0], sums[1]);
    }
  sums[0] += uint32_t(wide_sum((I)first)), sums[1] += uint32_t(wide_sum((I)second));
}

void sum_part(const Summand& part, Index start, Index stop, uint32_t* sums) {
  const auto sum = part.bytes == 1 ? sum_rows<uint8_t> : part.bytes == 2 ? sum_rows<uint16_t> : sum_rows<uint32_t>;
  sum(part.elements, start, stop, part.position, sums);
}

// Takes a part's sums in instalments, inside another loop. A loop that mostly loads then leaves no arithmetic unit idle.
class RunningSums {
 public:
  static constexpr Index kStep = 16;

  explicit RunningSums(const Summand& part) : part_(part) { start_head(); }

  bool can_advance() const { return part_.bytes == 2 && part_.elements.width % kStep == 0; }

  // Adds the next `count` elements, in the order [heads, rows, dim]. It calls `work(at)` beside each kStep of them.
  template <class Work>
  INLINE void advance(Index count, Work work) {
    U keys = keys_, first = first_, second = second_;
    const uint8_t *next = next_, *row_end = row_end_;
    for (Index at = 0; at < count; at += kStep) {
      U begun[kStep / kWidth];
      UNROLL for (Index i = 0; i < kStep / kWidth; ++i) begun[i] = begin_hash((U)load_u16(next + 2 * kWidth * i) + keys), keys += kWidth * kPerChannel;
      work(at);
      UNROLL for (const U x : begun) add_begun(x, first, second);
      if ((next += 2 * kStep) != row_end) continue;
      if (__builtin_expect(--rows_left_ > 0, 1)) row_end += part_.elements.token_stride, next = row_end - 2 * part_.elements.width, keys += to_next_row_;
      else ++head_, start_head(), next = next_, row_end = row_end_, keys = keys_;
    }
    keys_ = keys, first_ = first, second_ = second, next_ = next, row_end_ = row_end, advanced_ = true;
  }

  // Adds the elements that are left, of which there must be some, and then adds the totals to `sums`.
  void finish(uint32_t* sums) {
    if (!advanced_) return sum_part(part_, 0, part_.rows, sums);
    const Index rows = (part_.elements.heads - head_ - 1) * part_.rows + rows_left_ - 1;
    advance(rows * part_.elements.width + (row_end_ - next_) / 2, [](Index) {});
    sums[0] += uint32_t(wide_sum((I)first_)), sums[1] += uint32_t(wide_sum((I)second_));
  }

 private:
  INLINE void start_head() {
    const Elements& e = part_.elements;
    next_ = e.data + head_ % e.heads * e.head_stride, row_end_ = next_ + 2 * e.width, rows_left_ = part_.rows;
    keys_ = ((U)kLane + uint32_t(head_ * e.width)) * kPerChannel + uint32_t(part_.position) * kPerToken;
  }

  const Summand part_;
  const U to_next_row_ = U{} + (kPerToken - uint32_t(part_.elements.width) * kPerChannel);
  U keys_, first_ = {}, second_ = {};
  const uint8_t *next_, *row_end_;
  Index head_ = 0, rows_left_;
  bool advanced_ = false;
};

void checksum(const Summand* parts, Index count, const Index* bounds, Index runs, uint32_t* sums, int threads) {
  share(count * runs, threads, [&](Tasks& tasks) {
    for (Index task; tasks.take(task);) {
      const Summand& part = parts[task % count];
      const Index* run = bounds + task / count;
      sum_part(part, most(run[0] - part.position, 0), least(run[1] - part.position, part.rows), sums + 2 * task);
    }
  });
}
