// The three Streams that LayerCoder (layer.h) runs with. Observer reads elements that are already in the cache, Encoder
// also writes them to an rANS stream, and Decoder reads them from one.
//
// A stream is: u32 escape count, the escaped elements, a u32 state per lane, then 16-bit rANS words.
// `transfer` handles one step: `count` vectors, kParts to a token, from token `first`.

constexpr Index kMaxParts = kMaxLanes / kWidth;

template <class W>
struct Observer {
  static constexpr bool kNeedsGrids = false;

  explicit Observer(Chunk& chunk) { chunk.intact = true; }

  INLINE void transfer(const BlockElements<W::kBytes>& block, Index first, Index count, const Grid*, I* elements) {
    for (Index i = 0; i < count; ++i) elements[i] = block.read(i % kParts, first + i / kParts);
  }

  void finish() {}
};

// rANS is last in, first out, so the symbols are noted on the way forwards and coded backwards at the end.
template <class W>
class Encoder {
 public:
  static constexpr bool kNeedsGrids = true;

  Encoder(Chunk& chunk, const Layer& layer)
      : chunk_(chunk), layer_(layer), notes_(chunk.tokens * layer.blocks * kParts * kNoteSize), next_(notes_) {}

  INLINE void transfer(const BlockElements<W::kBytes>& block, Index first, Index count, const Grid* grids, I* elements) {
    for (Index i = 0; i < count; ++i, next_ += kNoteSize) {
      const I active = block.active[i % kParts], element = elements[i] = block.read(i % kParts, first + i / kParts);
      const Symbol s = W::describe(grids[i], element, layer_.cumulative);
      const I coded = active & ~s.escaped;
      next_[0] = select(active, s.start | (s.frequency - 1) << 16, splat((kSlots - 1) << 16));
      next_[1] = (s.bits | s.count << 16) & active;
      if (W::kTail) next_[2] = ((element & ((1 << W::kTail) - 1)) << (16 - W::kTail) | W::kTail << 16) & coded;
      for (unsigned set = lanes_set(s.escaped & active); set; set &= set - 1) {
        const int32_t escaped = element[__builtin_ctz(set)];
        std::memcpy(chunk_.stream + 4 + escapes_++ * W::kBytes, &escaped, W::kBytes);
      }
    }
  }

  void finish() {
    I states[kMaxParts];
    for (I& state : states) state = splat(kLowestState);
    Writer writer{chunk_.stream + chunk_.size};
    const Index step = chunk_.lanes / kBlock;
    for (Index block = 0; block < layer_.blocks; ++block)
      for (Index first = (chunk_.tokens - 1) / step * step; first >= 0; first -= step) {
        const Index count = kParts * least(step, chunk_.tokens - first);
        next_ -= count * kNoteSize;
        for (int part = kNoteSize - 1; part > 0; --part)
          for (Index i = count - 1; i >= 0; --i) {
            const I note = next_[i * kNoteSize + part];
            states[i] = writer.push_bits(states[i], note & 0xffff, note >> 16);
          }
        for (Index i = count - 1; i >= 0; --i) {
          const I note = next_[i * kNoteSize];
          states[i] = writer.push(states[i], note & 0xffff, (note >> 16) + 1);
        }
      }
    const Index escape_bytes = 4 + escapes_ * W::kBytes;
    uint8_t* start = writer.end - 4 * chunk_.lanes;
    std::memcpy(start, states, 4 * chunk_.lanes);
    store(chunk_.stream, uint32_t(escapes_));
    std::memmove(start - escape_bytes, chunk_.stream, escape_bytes);
    chunk_.size -= start - escape_bytes - chunk_.stream;
    chunk_.stream = start - escape_bytes;
    chunk_.intact = true;
  }

 private:
  static constexpr int kNoteSize = W::kTail ? 3 : 2;

  Chunk& chunk_;
  const Layer& layer_;
  Buffer<I> notes_;
  I* next_;
  Index escapes_ = 0;
};

// Reads nothing outside the stream, whatever it holds. Damage shows as `intact` being false, or as wrong values.
template <class W>
class Decoder {
 public:
  static constexpr bool kNeedsGrids = true;

  Decoder(Chunk& chunk, const Layer& layer) : chunk_(chunk), layer_(layer), reader_{chunk.stream, chunk.size + 1, chunk.size} {
    const Index declared = chunk.size < 4 ? 0 : load_as<uint32_t>(chunk.stream), states_at = 4 + declared * W::kBytes;
    if (states_at + 4 * chunk.lanes > chunk.size) return;
    escapes_ = declared;
    std::memcpy(states_, chunk.stream + states_at, 4 * chunk.lanes);
    reader_.at = states_at + 4 * chunk.lanes;
  }

  INLINE void transfer(const BlockElements<W::kBytes>& block, Index first, Index count, const Grid* grids, I* elements) {
    Reader reader = reader_;
    I cells[kMaxParts], escaped[kMaxParts], any_escaped = {};
    for (Index i = 0; i < count; ++i) cells[i] = lookup(layer_.symbols, (grids[i].table << kSlotBits) + (states_[i] & (kSlots - 1)));
    for (Index i = 0; i < count; ++i) {
      const I active = block.active[i % kParts], slot = states_[i] & (kSlots - 1);
      const Symbol s = W::find(grids[i], cells[i], layer_, cells[i]);
      any_escaped |= escaped[i] = s.escaped & active;
      states_[i] = select(active, (I)((U)s.frequency * ((U)states_[i] >> kSlotBits) + (U)(slot - s.start)), states_[i]);
    }
    for (Index i = 0; i < count; ++i) states_[i] = reader.refill(states_[i]);
    for (Index i = 0; i < count; ++i) {
      I bits;
      elements[i] = W::assemble(grids[i], cells[i], states_[i] & 0xffff, bits) & block.active[i % kParts];
      states_[i] = reader.pop_bits(states_[i], bits & block.active[i % kParts] & ~escaped[i]);
    }
    if (W::kTail)
      for (Index i = 0; i < count; ++i) {
        elements[i] = ((I)((U)elements[i] << W::kTail) | (states_[i] & 0xffff) >> (16 - W::kTail)) & block.active[i % kParts];
        states_[i] = reader.pop_bits(states_[i], W::kTail & block.active[i % kParts] & ~escaped[i]);
      }
    reader_ = reader;
    if (__builtin_expect(lanes_set(any_escaped), 0))
      for (Index i = 0; i < count; ++i)
        for (unsigned set = lanes_set(escaped[i]); set; set &= set - 1) elements[i][__builtin_ctz(set)] = next_escape();
    for (Index i = 0; i < count; ++i) block.write(i % kParts, first + i / kParts, elements[i]);
  }

  void finish() {
    chunk_.intact = reader_.at == chunk_.size && used_ == escapes_;
    for (Index i = 0; i < chunk_.lanes / kWidth; ++i) chunk_.intact &= !lanes_set(states_[i] != kLowestState);
  }

 private:
  int32_t next_escape() {
    int32_t element = 0;
    if (used_ < escapes_) std::memcpy(&element, chunk_.stream + 4 + used_ * W::kBytes, W::kBytes);
    ++used_;
    return element;
  }

  Chunk& chunk_;
  const Layer& layer_;
  Reader reader_;
  I states_[kMaxParts] = {};
  Index escapes_ = 0, used_ = 0;
};
