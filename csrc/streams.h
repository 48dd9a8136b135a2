// The three Streams that LayerCoder (layer.h) runs with. Observer reads elements that are already in the cache, Encoder
// also writes them to an rANS stream, and Decoder reads them from one.
//
// A stream is: u32 escape count, the escaped elements, a u32 state per lane, then 16-bit rANS words.
// `transfer` handles one step: `count` vectors, kParts to a token, from token `first`. It has a quicker form for the usual
// step, whose block is dense, whose tokens are a multiple of `Group`, and for which the stream `has_room`. `Group` is 0 otherwise.
// A step's format `E` may differ from the stream's `W`, if both have the same size and tail.

constexpr Index kMaxParts = kMaxLanes / kWidth;

template <class W>
struct Observer {
  static constexpr bool kNeedsGrids = false;

  explicit Observer(Chunk& chunk) { chunk.intact = true; }

  INLINE bool has_room() const { return true; }

  template <int Group, class E = W, class Block>
  INLINE void transfer(const Block& block, Index first, Index count, const Grid*, I* elements) {
    for (Index i = 0; i < count; ++i) elements[i] = block.template read<(Group > 0)>(i % kParts, first + i / kParts);
  }

  void finish() {}
};

// rANS is last in, first out, so the symbols are recorded in order and coded backwards at the end.
template <class W>
class Encoder {
 public:
  static constexpr bool kNeedsGrids = true;

  // Reserves room for `blocks` blocks of `tokens` tokens each.
  Encoder(Chunk& chunk, const Layer& layer, Index blocks, Index tokens)
      : chunk_(chunk), layer_(layer), blocks_(blocks), tokens_(tokens), notes_(tokens * blocks * kParts * kNoteSize), next_(notes_) {}

  INLINE bool has_room() const { return true; }

  template <int Group, class E = W, class Block>
  INLINE void transfer(const Block& block, Index first, Index count, const Grid* grids, I* elements) {
    for (Index i = 0; i < count; ++i, next_ += kNoteSize) {
      const I active = block.template mask<(Group > 0)>(i % kParts);
      const I element = elements[i] = block.template read<(Group > 0)>(i % kParts, first + i / kParts);
      const Symbol s = E::describe(grids[i], element, layer_.cumulative);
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
    for (Index block = 0; block < blocks_; ++block)
      for (Index first = (tokens_ - 1) / step * step; first >= 0; first -= step) {
        const Index count = kParts * least(step, tokens_ - first);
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
  const Index blocks_, tokens_;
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

  // A lane takes at most three words in a step.
  INLINE bool has_room() const { return reader_.at + 6 * chunk_.lanes <= reader_.size; }

  template <int Group, class E = W, class Block>
  INLINE void transfer(const Block& block, Index first, Index count, const Grid* grids, I* elements) {
    I symbols[kMaxParts];
    if (pop_symbols<Group, E>(block, count, grids, symbols)) finish_step<(Group > 0), false, E>(block, first, count, grids, symbols, elements);
    else finish_step<false, true, E>(block, first, count, grids, symbols, elements);
  }

  void finish() {
    chunk_.intact = reader_.at == chunk_.size && used_ == escapes_;
    for (Index i = 0; i < chunk_.lanes / kWidth; ++i) chunk_.intact &= !lanes_set(states_[i] != kLowestState);
  }

 private:
  // Finds each lane's symbol, and takes its slots from the state. Returns false if any is the escape.
  template <int Group, class E, class Block>
  INLINE bool pop_symbols(const Block& block, Index count, const Grid* grids, I* symbols) {
    if constexpr (Group > 0 && kSearches && W::kBytes > 1) {  // Most FP8 elements span several cells.
      if (spans_cells<E>(grids)) return look_up<true, E>(block, 0, count, grids, symbols);
      bool plain = true;
      for (Index at = 0; at < count; at += Group * kParts)
        for (unsigned left = search<E, Group>(*layer_.search, grids + at, states_ + at, symbols + at); __builtin_expect(left, 0); left &= left - 1)
          plain &= look_up_token<E>(block, at + kParts * __builtin_ctz(left), grids, symbols);
      return plain;
    } else if constexpr (Group > 0 && kGuesses && W::kBytes > 1) {
      if (spans_cells<E>(grids)) return look_up<true, E>(block, 0, count, grids, symbols);
      bool plain = true;
      for (Index at = 0; at < count; at += Group * kParts) {
        const Misses misses = guess<E, Group * kParts>(*layer_.search, grids + at, states_ + at, symbols + at);
        for (unsigned left = misses.wrong; left; left &= left - 1) correct_symbol(at + __builtin_ctz(left), grids, symbols);
        for (unsigned left = misses.wrong | misses.wide; left; left &= left - 1)
          plain &= !lanes_set(pop_found<true, E>(block, at + __builtin_ctz(left), grids, symbols));
      }
      return plain;
    }
    return look_up<(Group > 0), E>(block, 0, count, grids, symbols);
  }

  // Whether a token's expected elements are wider than their cells, as a lossy rung's are. A search would fail for those.
  template <class E>
  static INLINE bool spans_cells(const Grid* grids) {
    return lanes_set(E::wide(grids[0], grids[0].origin + kCells / 2) & E::wide(grids[1], grids[1].origin + kCells / 2)) == (1u << kWidth) - 1;
  }

  template <class E, class Block>
  NOINLINE bool look_up_token(const Block& block, Index at, const Grid* grids, I* symbols) {
    return look_up<true, E>(block, at, at + kParts, grids, symbols);
  }

  template <bool Dense, class E, class Block>
  INLINE bool look_up(const Block& block, Index start, Index stop, const Grid* grids, I* symbols) {
    I escaped = {};
    for (Index i = start; i < stop; ++i) symbols[i] = lookup(layer_.symbols, (grids[i].table << kSlotBits) + (states_[i] & (kSlots - 1)));
    for (Index i = start; i < stop; ++i) escaped |= pop_found<Dense, E>(block, i, grids, symbols);
    return !lanes_set(escaped);
  }

  // Moves each guess to the symbol that owns the slot, which is usually its neighbour.
  INLINE void correct_symbol(Index i, const Grid* grids, I* symbols) const {
    for (I step = splat(-1); lanes_set(step != 0); symbols[i] += step) {
      const I range = lookup(layer_.ranges, (grids[i].table << 8) + symbols[i]), within = (states_[i] & (kSlots - 1)) - (range & 0xffff);
      step = (within < 0) - (within >= range >> 16);
    }
  }

  // Takes the slots of vector i's symbols from its states. Returns the lanes whose symbol is the escape.
  template <bool Dense, class E, class Block>
  INLINE I pop_found(const Block& block, Index i, const Grid* grids, const I* symbols) {
    const I active = block.template mask<Dense>(i % kParts), slot = states_[i] & (kSlots - 1);
    const Symbol s = E::find(grids[i], symbols[i], layer_);
    states_[i] = select(active, (I)((U)s.frequency * ((U)states_[i] >> kSlotBits) + (U)(slot - s.start)), states_[i]);
    return s.escaped & active;
  }

  // Reads the elements' fine bits and tails, and writes them to the cache.
  template <bool Usual, bool Escapes, class E, class Block>
  INLINE void finish_step(const Block& block, Index first, Index count, const Grid* grids, const I* symbols, I* elements) {
    const auto active = [&](Index i) { return block.template mask<Usual>(i % kParts); };
    const auto coded = [&](Index i) { return Escapes ? active(i) & (symbols[i] != kCells) : active(i); };
    Reader reader = reader_;
    const auto refill = [&]() __attribute__((always_inline)) {  // In a loop of its own, the core overlaps more vectors.
      for (Index i = 0; i < count; ++i) states_[i] = reader.refill<Usual>(states_[i]);
    };
    refill();
    for (Index i = 0; i < count; ++i) {
      I bits;
      elements[i] = E::assemble(grids[i], grids[i].origin + symbols[i], states_[i] & 0xffff, bits) & active(i);
      states_[i] = pop_bits(states_[i], bits & coded(i));
    }
    refill();
    if (W::kTail) {
      for (Index i = 0; i < count; ++i) {
        elements[i] = ((I)((U)elements[i] << W::kTail) | (states_[i] & 0xffff) >> (16 - W::kTail)) & active(i);
        states_[i] = pop_bits(states_[i], W::kTail & coded(i));
      }
      refill();
    }
    reader_.at = reader.at;
    if (Escapes)
      for (Index i = 0; i < count; ++i)
        for (unsigned set = lanes_set(active(i) & ~coded(i)); set; set &= set - 1) elements[i][__builtin_ctz(set)] = next_escape();
    for (Index i = 0; i < count; ++i) block.template write<Usual>(i % kParts, first + i / kParts, elements[i]);
  }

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
