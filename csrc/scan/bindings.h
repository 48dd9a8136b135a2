// Converts Python's arguments to those of the scan kernel, and its results back, for module.cpp.

void fill_scan_tables(ScanTables* tables, const Dense<const int32_t, 2>& frequencies) {
  constexpr int kSlots = 1 << kScanSlotBits, kEscape = kScanSymbols - 1, kShift = kSlotBits - kScanSlotBits;
  REQUIRE(frequencies.shape(0) == kScanTables && frequencies.shape(1) == kScanSymbols);
  new (tables) ScanTables;
  for (int table = 0; table < kScanTables; ++table) {
    const int32_t* row = frequencies.data() + table * kScanSymbols;
    REQUIRE(std::all_of(row, row + kScanSymbols, [](int32_t slots) { return slots >= 0 && slots < kSlots; }));
    REQUIRE(std::accumulate(row, row + kScanSymbols, 0) == kSlots && row[0] == 0 && row[kEscape] == 1);
    int32_t* by_symbol = tables->by_symbol + table * kScanSymbols;
    for (int symbol = kEscape, start = kSlots; symbol >= 0; --symbol) {
      const int32_t slots = row[symbol];
      start -= slots;
      by_symbol[symbol] = slots ? (slots << 16 | start) << kShift : by_symbol[kEscape];
      std::fill_n(tables->by_slot + table * kSlots + start, slots, (symbol - kScanSymbols / 2) * (1 << 24) | slots << 12 | start);
    }
  }
}

// Runs a scan. `lengths` has the `rows` and the `used` of each stream. Returns whether those were intact, and the new ones.
std::pair<bool, std::vector<nb::bytes>> run_scan(const Backend& backend, const ScanTables& tables, const Dense<const float, 3>& gains,
                                                 const Integers& sizes, const Dense<const int32_t, 2>& matches, const Floats& steps,
                                                 const Strided<float, 2>& coefficients, const Strided<float, 2>& means,
                                                 const std::vector<nb::object>& streams, const std::vector<std::pair<Index, Index>>& lengths,
                                                 const std::vector<Index>& counts) {
  const Index tokens = coefficients.shape(0), width = coefficients.shape(1);
  REQUIRE(width > 0 && width % kBlock == 0 && count(sizes) == width && Index(means.shape(1)) == width);
  REQUIRE(gains.shape(0) == kClasses && Index(gains.shape(1)) == width / kBlock && gains.shape(2) == kSources);
  REQUIRE(Index(matches.shape(0)) == tokens && matches.shape(1) == 3 && count(steps) == tokens && lengths.size() == streams.size());
  REQUIRE(std::all_of(sizes.data(), sizes.data() + width, [](int32_t size) { return 0 < size && size <= 1 << 24; }));
  const Match* const found = reinterpret_cast<const Match*>(matches.data());
  for (Index t = 0; t < tokens; ++t) {
    const Match& m = found[t];
    REQUIRE(-1 <= m.token && m.token < t && 0 <= m.kind && m.kind < kClasses && 0 <= m.rank && m.rank < Index(means.shape(0)));
  }
  std::vector<ScanPart> parts;
  LentStreams lent;
  Index left = tokens;
  for (const auto& [held, used] : lengths) {
    REQUIRE(0 < used && used <= held && used <= left);
    parts.push_back({nullptr, 0, held, used}), left -= used;
    lent.lend(streams[parts.size() - 1], parts.back());
  }
  std::vector<std::unique_ptr<uint8_t[]>> buffers;
  for (const Index rows : counts) {
    REQUIRE(0 < rows && rows <= left);
    const Index size = 4 * rows * width + 4 * kBlock + 32;  // Two words for each number, the states, and the writer's slack.
    parts.push_back({buffers.emplace_back(new uint8_t[size]).get(), size, rows, rows}), left -= rows;
  }
  REQUIRE(left == 0);
  const Scan job{tables, gains.data(), sizes.data(), found, steps.data(), rows(coefficients), rows(means), parts.data(), Index(streams.size()), Index(counts.size())};
  bool intact;
  {
    nb::gil_scoped_release released;
    intact = backend.scan(job);
  }
  std::vector<nb::bytes> written;
  for (size_t i = streams.size(); intact && i < parts.size(); ++i) written.emplace_back(parts[i].stream, parts[i].size);
  return {intact, written};
}
