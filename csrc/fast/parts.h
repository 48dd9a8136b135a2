// Writing and reading `fast` streams. kvdelta/kernels/reference/fast.py specifies them.

// Coding stops at the first tile that takes it past the raw size. An element makes at most two 16-bit units, and the writer
// may overwrite 32 bytes more.
INLINE Index scratch_size(const Part& part) { return part.raw_size() + 4 * kTileElements + 32; }

// An element's index into `FastTables::by_symbol`.
template <class S>
INLINE uint16_t symbol_of(uint16_t upper, uint16_t context) {
  const uint16_t relative = (upper >> S::kMiddleBits) - context, level = relative & S::kLevelMask;
  const uint16_t step = level < kSteps - 1 ? level : kSteps - 1;
  return (context >> kShapeShift) << 7 | (context & 1) << 6 | (relative >> S::kLevelBits & 1) << 5 | step;
}

// Rounds `count` up to a multiple of 32, so that a writer's last vector holds valid ranges.
INLINE void look_up_ranges(const int32_t* table, const uint16_t* symbols, int32_t* ranges, Index count) {
  for (Index at = 0; at < count; at += 32)
    UNROLL for (Index i = at; i < at + 32; ++i) {
      int32_t range = table[symbols[i]];
      asm("" : "+r"(range));  // Keeps the compiler from building vectors here, which is slower than these stores.
      ranges[i] = range;
    }
}

template <class S>
INLINE void split_elements(Index count, const uint8_t* __restrict elements, uint16_t* __restrict uppers, uint8_t* __restrict low) {
  for (Index i = 0; i < count; ++i) {
    uppers[i] = S::upper(elements, i);
    if (S::kLowBytes) store(low + i * S::kLowBytes, typename S::Low(S::element(elements, i)));
  }
}

template <class S>
INLINE void join_elements(Index count, const uint16_t* __restrict uppers, const uint8_t* __restrict low, uint8_t* __restrict elements) {
  using Element = typename S::Element;
  for (Index i = 0; i < count; ++i) {
    const Element below = S::kLowBytes ? load_as<typename S::Low>(low + i * S::kLowBytes) : 0;
    store(elements + i * sizeof(Element), Element(Element(uppers[i]) << 8 * S::kLowBytes | below));
  }
}

// Returns false, and leaves the stream's bytes undefined, if a raw stream would be no larger.
template <class S>
bool pack_coded(const FastTables& tables, Part& part, uint8_t* scratch) {
  const Survey<S> survey(part);
  int first_byte = survey.flags() + 1;
  for (Index lanes = kMinFastLanes; lanes < kMaxFastLanes && 2 * lanes * kElementsPerLane <= part.count(); lanes *= 2) ++first_byte;
  const Fields fields(part, first_byte, S::kLowBytes);
  if (fields.units >= part.raw_size()) return false;
  part.stream[0] = first_byte;
  survey.write(fields, part.stream);

  const Tiles<S> tiles(part, fields);
  uint8_t* const end = scratch + scratch_size(part);
  FastWriter<S> writer(fields.lanes, end);
  alignas(64) uint16_t contexts[kTileElements], uppers[kTileElements] = {}, symbols[kTileElements] = {};
  alignas(64) int32_t ranges[kTileElements];
  for (Index first = (part.count() - 1) / kTileElements * kTileElements; first >= 0; first -= kTileElements) {
    const Index count = least(kTileElements, part.count() - first);
    uint8_t* const low = part.stream + fields.low + first * S::kLowBytes;
    if (!tiles.repeats(first + kTileElements)) tiles.load_contexts(first, count, contexts);
    tiles.each_run(first, count, [&](uint8_t* elements, Index at, Index run) { split_elements<S>(run, elements, uppers + at, low + at * S::kLowBytes); });
    for (Index i = 0; i < count; ++i) symbols[i] = symbol_of<S>(uppers[i], contexts[i]);
    look_up_ranges(tables.by_symbol[fields.first_shape()], symbols, ranges, count);
    writer.write(uppers, ranges, count);
    part.size = fields.units + (end - writer.units());
    if (part.size >= part.raw_size()) return false;
  }
  std::memcpy(part.stream + fields.states, writer.states(), 4 * fields.lanes);
  std::memcpy(part.stream + fields.units, writer.units(), part.size - fields.units);
  return true;
}

// The reader may advance `sums` over the tiles that are already in place.
template <class S>
bool unpack_coded(const FastTables& tables, const Part& part, RunningSums* sums) {
  const Fields fields(part, part.stream[0], S::kLowBytes);
  const bool known = part.stream[0] < 2 * kByRow && fields.lanes >= kMinFastLanes && fields.lanes <= kMaxFastLanes;
  if (!known || fields.units > part.size) return false;
  const Tiles<S> tiles(part, fields);
  FastReader<S> reader(tables, fields, part.stream, part.size);
  // With 16 lanes, a vector of 32 can start in the tile's last 16 elements.
  alignas(64) uint16_t contexts[kTileElements + 16] = {}, uppers[kTileElements + 16];
  for (Index first = 0; first < part.count(); first += kTileElements) {
    const Index count = least(kTileElements, part.count() - first);
    if (!tiles.repeats(first)) tiles.load_contexts(first, count, contexts), reader.expect(contexts);
    // A bf16 element is all upper bits, so the reader can put it in place, if the tile ends where a vector does.
    const bool whole_vectors = count == kTileElements && fields.lanes >= 32;
    if (uint8_t* elements = std::is_same_v<S, Split<uint16_t, 8>> && whole_vectors ? tiles.dense(first, count) : nullptr) {
      reader.read(reinterpret_cast<uint16_t*>(elements), count, first ? sums : nullptr);
      continue;
    }
    reader.read(uppers, count, first ? sums : nullptr);
    const uint8_t* const low = part.stream + fields.low + first * S::kLowBytes;
    tiles.each_run(first, count, [&](uint8_t* elements, Index at, Index run) {
      prefetch_ahead(elements, run * sizeof(typename S::Element));
      join_elements<S>(run, uppers + at, low + at * S::kLowBytes, elements);
    });
  }
  return reader.finished();
}

template <class Visit>
bool with_split(Format format, Visit visit) {
  if (format.bytes == 4) return visit(Split<uint32_t, 8>());
  if (format.bytes == 2) return format.exponent == 8 ? visit(Split<uint16_t, 8>()) : visit(Split<uint16_t, 5>());
  return format.exponent == 5 ? visit(Split<uint8_t, 5>()) : visit(Split<uint8_t, 4>());
}

// Calls `copy(row, its place in a raw stream, its size)` for each row.
template <class Copy>
void each_raw_row(const Part& part, Copy copy) {
  const Index size = part.elements.width * part.format.bytes;
  for (Index head = 0; head < part.elements.heads; ++head)
    for (Index r = 0; r < part.rows; ++r) copy(part.row(head, r), part.stream + 1 + (head * part.rows + r) * size, size);
}

void pack_part(const FastTables& tables, Part& part, uint8_t* scratch) {
  if (with_split(part.format, [&](auto split) { return pack_coded<decltype(split)>(tables, part, scratch); })) return;
  part.stream[0] = 0, part.size = part.raw_size();
  each_raw_row(part, [](const uint8_t* row, uint8_t* raw, Index size) { std::memcpy(raw, row, size); });
}

void pack(const FastTables& tables, Part* parts, Index count, int threads) {
  Index largest = 0;
  for (Index i = 0; i < count; ++i) largest = most(largest, scratch_size(parts[i]));
  share(count, threads, [&](Tasks& tasks) {
    Buffer<uint8_t> scratch(largest);
    for (Index task; tasks.take(task);) pack_part(tables, parts[task], scratch);
  });
}

bool unpack_part(const FastTables& tables, const Part& part, RunningSums* sums = nullptr) {
  if (part.size == 0) return false;
  if (part.stream[0]) return with_split(part.format, [&](auto split) { return unpack_coded<decltype(split)>(tables, part, sums); });
  if (part.size != part.raw_size()) return false;
  each_raw_row(part, [](uint8_t* row, const uint8_t* raw, Index size) { std::memcpy(row, raw, size); });
  return true;
}

bool unpack(const FastTables& tables, const Part* parts, Index count, int threads) {
  std::atomic<bool> intact{true};
  share(count, threads, [&](Tasks& tasks) {
    for (Index task; tasks.take(task);)
      if (!unpack_part(tables, parts[task])) intact = false;
  });
  return intact;
}
