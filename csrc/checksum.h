// The two sums of hashed elements behind a digest of rows. kvdelta/kernels/reference/checksum.py specifies them.

template <class V>
INLINE void add_hashes(V x, V& first, V& second) {
  x = (x ^ x >> 16) * 0x7feb352du, x = (x ^ x >> 15) * 0x846ca68bu, x ^= x >> 16;
  first += x, second += x * (x >> 15 | 1);
}

template <class Element>
void sum_rows(const Elements& elements, Index start, Index stop, Index position, uint32_t* sums) {
  constexpr uint32_t kPerToken = 0x9e3779b1, kPerChannel = 0x85ebca77;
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

void checksum(const Summand* parts, Index count, const Index* bounds, Index runs, uint32_t* sums, int threads) {
  share(count * runs, threads, [&](Tasks& tasks) {
    for (Index task; tasks.take(task);) {
      const Summand& part = parts[task % count];
      const Index* run = bounds + task / count;
      sum_part(part, most(run[0] - part.position, 0), least(run[1] - part.position, part.rows), sums + 2 * task);
    }
  });
}
