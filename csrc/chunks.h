// Sharing a layer's chunks among threads. Each thread takes whole chunks, unless there is only one.

constexpr Index kMostRunners = 4;  // The serial stream is at least a quarter of the work, so more threads would only wait.

template <class W, class Stream>
void code_alone(const Layer& layer, Chunk& chunk, Stream& stream) {
  const Index step = chunk.lanes / kBlock;
  // A small batch keeps its grids in L1. A larger one pays where each batch must bring the table of guesses back there.
  Index batch = kGuesses ? least(4 * kTokenStep, round_up(chunk.tokens, kTokenStep)) : kTokenStep;
  while (batch % step) batch += kTokenStep;
  LayerCoder<W> coder(layer, chunk, 0, chunk.tokens, batch);
  for (Index index = 0; index < layer.blocks; ++index) {
    const BlockElements<W::kBytes> block(chunk, layer.channels + index * kBlock);
    for (Index offset = 0; offset < chunk.tokens; offset += batch)
      coder.expect(index, block, offset, Stream::kNeedsGrids), coder.transfer(block, stream), coder.observe(block);
  }
}

// Codes one chunk on several threads. Its tokens are cut into runs, and only one run can use the chunk's stream at a time.
// Meanwhile the others observe their last block and prepare their next. A "leg" is the work on one block of one run. Legs
// are taken in order, so a thread waits only for legs that another thread is already working on.
template <class W, class Stream>
void code_in_relay(const Layer& layer, Chunk& chunk, Stream& stream, Index runners) {
  const Index length = round_up((chunk.tokens + runners - 1) / runners, chunk.lanes / kBlock), runs = (chunk.tokens + length - 1) / length;
  struct alignas(64) Count { std::atomic<Index> value{0}; } taken, transferred, observed[kMostRunners];
  struct alignas(64) Run { std::optional<LayerCoder<W>> coder; } each[kMostRunners];
  for (Index run = 0; run < runs; ++run) each[run].coder.emplace(layer, chunk, run * length, least(length, chunk.tokens - run * length), length);
  share(runs, runs, [&](Tasks&) {
    for (Index leg; (leg = taken.value.fetch_add(1)) < layer.blocks * runs;) {
      const Index index = leg / runs, run = leg % runs;
      const BlockElements<W::kBytes> block(chunk, layer.channels + index * kBlock);
      LayerCoder<W>& coder = *each[run].coder;
      wait_for(observed[run].value, index);
      coder.expect(index, block, 0, Stream::kNeedsGrids);
      wait_for(transferred.value, leg);
      coder.transfer(block, stream);
      transferred.value.store(leg + 1, std::memory_order_release);
      coder.observe(block);
      observed[run].value.store(index + 1, std::memory_order_release);
    }
  });
}

template <class W, class Stream>
void code_chunk(const Layer& layer, Chunk& chunk, Stream&& stream, int threads) {
  const Index runners = least(least(threads, kMostRunners), chunk.tokens / kTokenStep);
  runners > 1 ? code_in_relay<W>(layer, chunk, stream, runners) : code_alone<W>(layer, chunk, stream);
  stream.finish();
}

void code(const Layer& layer, Chunk* chunks, Index count, int threads) {
  const int each = count == 1 ? threads : 1;
  share(count, threads, [&](Tasks& tasks) {
    for (Index task; tasks.take(task);) {
      Chunk& chunk = chunks[task];
      if (chunk.ggml[0].type != GgmlType::none) code_ggml(layer, chunk);
      else with_format(chunk.format, [&](auto format) {
        using W = decltype(format);
        if (chunk.mode == Mode::emit) emit<W>(layer, chunk);
        if (chunk.mode == Mode::observe) code_chunk<W>(layer, chunk, Observer<W>(chunk), each);
        if (chunk.mode == Mode::encode) code_chunk<W>(layer, chunk, Encoder<W>(chunk, layer, layer.blocks, chunk.tokens), each);
        if (chunk.mode == Mode::decode) code_chunk<W>(layer, chunk, Decoder<W>(chunk, layer), each);
      });
    }
  });
}
