// One layer of one chunk whose rows are in ggml's block types, as kvdelta/kernels/reference/ggml.py specifies.
//
// The prediction is LayerCoder's. It is carried over to the stored channels, which a Hadamard matrix may have mixed, and
// there each block's scale is coded, and then its integers.

using Half = ElementFormat<2, 5, 10, 0>;
using Brain = ElementFormat<2, 8, 7, 0>;

// With this format, LayerCoder leaves each element's mean and variance in its Grid, and takes floats as elements.
struct Moments {
  static constexpr int kBytes = 4;
  static INLINE Grid grid(F mean, F variance) { return {(I)clean(mean), (I)clean(variance), I{}}; }
  static INLINE F value(I element) { return clean((F)element); }
};

// Between 1024 and 2048, fp16 counts in ones. So the integer n is coded as the fp16 number 1536 + n.
constexpr int32_t kIntegerZero = 0x6600;

INLINE Grid integer_grid(F mean, F variance) {
  const I level = ((I)clamp(variance, splat(0x1p-4f), splat(0x1p14f)) >> 22) - 254, exponent = (level >> 2) - 2;
  return {exponent, nearest((mean + 1536.5f) * two_to(-exponent)) - kCells / 2, level & 3};
}

// The elements of one step, in the shape in which a Stream reads and writes a block.
struct Step {
  I *elements, active[kParts];

  Step(I* each, Index lanes) : elements(each) {
    for (int i = 0; i < kParts; ++i) active[i] = lanes_before(lanes, kWidth * i);
  }
  template <bool Dense>
  INLINE I mask(int part) const { return Dense ? splat(-1) : active[part]; }
  template <bool Dense>
  INLINE I read(int part, Index) const { return elements[part] & mask<Dense>(part); }
  template <bool Dense>
  INLINE void write(int, Index, I) const {}
};

INLINE bool is_quantised(GgmlType type) { return block_bytes(type) < 64; }

// Reads the 32 integers of a block, or the bits of its 32 floats.
INLINE void read_block(GgmlType type, const uint8_t* block, I* out) {
  typedef int8_t Bytes __attribute__((vector_size(kWidth)));
  UNROLL for (int i = 0; i < kParts; ++i) {
    if (!is_quantised(type)) out[i] = load_u16(block + 2 * kWidth * i);
    else if (type == GgmlType::q8_0) out[i] = __builtin_convertvector(load_as<Bytes>(block + 2 + kWidth * i), I);
    else out[i] = (__builtin_convertvector(load_as<Bytes>(block + 2 + kWidth * (i % kHalf)), I) >> (4 * (i / kHalf)) & 15) - 8;
  }
}

INLINE void write_block(GgmlType type, uint8_t* block, const I* in) {
  typedef int8_t Bytes __attribute__((vector_size(kWidth)));
  UNROLL for (int i = 0; i < kParts; ++i) {
    if (!is_quantised(type)) store_u16(block + 2 * kWidth * i, in[i] & 0xffff);
    else if (type == GgmlType::q8_0) store(block + 2 + kWidth * i, __builtin_convertvector(in[i], Bytes));
    else if (i < kHalf) store(block + 2 + kWidth * i, __builtin_convertvector(((in[i] + 8) & 15) | (in[i + kHalf] + 8) << 4, Bytes));
  }
}

// The normalised Hadamard transform, which is its own inverse.
INLINE void turn_run(float* run, Index turn) {
  if (turn == 1) return;
  hadamard(run, turn, turn);
  const float scale = 1.0f / __builtin_sqrtf(float(turn));
  for (Index i = 0; i < turn; i += kWidth) store(run + i, load(run + i) * scale);
}

// Gives every channel of a Hadamard-rotated run the mean of their variances, which is summed by adding halves.
INLINE void level_run(float* run, Index turn) {
  if (turn == 1) return;
  for (Index half = turn / 2; half >= kWidth; half /= 2)
    for (Index i = 0; i < half; i += kWidth) store(run + i, load(run + i) + load(run + half + i));
  F sum = load(run);
  if (kWidth > 8) sum += exchange<8>(sum);
  sum += exchange<4>(sum), sum += exchange<2>(sum), sum += exchange<1>(sum);
  for (Index i = 0; i < turn; i += kWidth) store(run + i, sum * (1.0f / float(turn)));
}

// A layer's stored channels: where their blocks are in the cache, and a batch of tokens' rows of them as floats.
class StoredRows {
 public:
  // A run is the fewest channels that can be Hadamard-rotated and quantised together.
  struct Run {
    GgmlType type;
    Index first, size, turn, token_stride;
    uint8_t* data;
    INLINE uint8_t* block(Index token, Index at) const { return data + token * token_stride + at / kBlock * block_bytes(type); }
  };

  StoredRows(const Layer& layer, const Chunk& c, Index tokens)
      : keys(c.keys.heads * c.keys.width), count(keys + c.values.heads * c.values.width), c_(c), stride_(count + 16),
        floats_(2 * tokens * stride_), tokens_(tokens), order_(layer.blocks * kBlock) {
    floats_.clear();
    const Index dim = c.keys.width;
    for (Index i = 0; i < layer.blocks * kBlock; ++i) {
      const Index channel = layer.channels[i], within = channel % dim;
      const bool moves = c.interleaved && channel >= 0 && channel < keys;
      order_[i] = int32_t(moves ? channel - within + within % (dim / 2) * 2 + within / (dim / 2) : channel);
    }
  }

  Run run_of(Index channel) const {
    const Elements& part = channel < keys ? c_.keys : c_.values;
    const GgmlPart& kind = c_.ggml[channel >= keys];
    const Index size = most(kind.turn, kBlock), origin = channel < keys ? 0 : keys, own = (channel - origin) / size * size;
    uint8_t* data = part.data + own / part.width * part.head_stride + own % part.width / kBlock * block_bytes(kind.type);
    return {kind.type, origin + own, size, kind.turn, part.token_stride, data};
  }

  const int32_t* channels(Index block) const { return order_ + block * kBlock; }
  float* values(Index t) const { return floats_ + t * stride_; }
  float* variances(Index t) const { return values(tokens_ + t); }

  // A coding block's channels among the floats. Its tokens are the batch's values, and then their variances.
  BlockElements<4> view(Index block) const {
    Chunk floats{};
    floats.keys = {reinterpret_cast<uint8_t*>(values(0)), 1, count, 0, 4 * stride_};
    return {floats, channels(block)};
  }

  const Index keys, count;

 private:
  const Chunk& c_;
  const Index stride_;
  Buffer<float> floats_;
  const Index tokens_;
  Buffer<int32_t> order_;
};

constexpr Index kGgmlBatch = 96;  // A multiple of kTokenStep, and of the kBlock tokens whose scales share a step.

class GgmlCoder : LayerCoder<Moments> {
 public:
  GgmlCoder(const Layer& layer, const Chunk& chunk)
      : LayerCoder(layer, chunk, 0, chunk.tokens, kGgmlBatch), rows_(layer, chunk, kGgmlBatch), seen_(rows_.count / kBlock),
        shifts_(layer.blocks * kGgmlBatch * kBlock) {}

  // Returns how many steps the chunk's stream has.
  static Index steps(const Chunk& c) {
    const auto of = [&](const Elements& part, GgmlType type) {
      const Index for_scales = type == GgmlType::q4_0 ? 2 : is_quantised(type);
      return part.heads * part.width / kBlock * (c.tokens + for_scales * round_up(c.tokens, kBlock) / kBlock);
    };
    return of(c.keys, c.ggml[0].type) + of(c.values, c.ggml[1].type);
  }

  // A stage is the fewest coding blocks that hold only whole runs.
  template <class Stream>
  void code(Stream& stream) {
    for (Index first = 0, last; first < layer_.blocks; first = last) {
      last = end_of_stage(first);
      for (Index offset = 0; offset < c_.tokens; offset += kGgmlBatch) {
        for (Index index = first; index < last; ++index) predict(index, offset, index + 1 < last, kept_shift(index - first));
        for (Index group = 0; group < count_; group += kBlock)
          for (Index channel = 0; channel < rows_.count; channel += kBlock)
            if (seen_[channel / kBlock]) code_run(stream, rows_.run_of(channel), group, least(kBlock, count_ - group));
        for (Index index = first; index < last; ++index) learn(index, kept_shift(index - first));
      }
    }
    stream.finish();
  }

 private:
  float* kept_shift(Index place) { return shifts_ + place * kGgmlBatch * kBlock; }

  // Also leaves in `seen_`, at each run's first block, how many of its channels the stage has.
  Index end_of_stage(Index index) {
    seen_.clear();
    Index missing = 0;
    do {
      for (Index lane = 0; lane < kBlock; ++lane)
        if (const Index channel = rows_.channels(index)[lane]; channel >= 0) {
          const StoredRows::Run run = rows_.run_of(channel);
          missing += (seen_[run.first / kBlock]++ ? 0 : run.size) - 1;
        }
    } while (++index < layer_.blocks && missing);
    return index;
  }

  // Until a block is known, the stage's later blocks take its expected residual and level for its true ones.
  void predict(Index index, Index offset, bool stands_in, float* kept) {
    const Block block = rows_.view(index);
    expect(index, block, offset, true);
    for (Index t = 0; t < count_; ++t)
      UNROLL for (int i = 0; i < kParts; ++i) {
        block.write(i, t, grids_[kParts * t + i].exponent);
        block.write(i, kGgmlBatch + t, grids_[kParts * t + i].origin);
      }
    std::memcpy(kept, shift_, count_ * kBlock * sizeof(float));
    if (!stands_in) return;
    for (Index t = 0; t < count_; t += kWidth)
      store(levels_ + (layer_.history + index) * padded_ + offset + t, ((I)load(variance_ + t) >> 16) - (127 << 7));
    if (!regresses_) return;
    for (Index at = 0; at < count_ * kBlock; at += kWidth)
      store(shift_ + at, (F)((I)clean(load(shift_ + at) * load(layer_.residual_gain + index * kBlock + at % kBlock)) & block.active[at / kWidth % kParts]));
    quantize_residual();
  }

  void learn(Index index, const float* kept) {
    const Block block = rows_.view(index);
    block_ = index;
    std::memcpy(shift_, kept, count_ * kBlock * sizeof(float));
    for (Index t = 0; t < count_; ++t)
      UNROLL for (int i = 0; i < kParts; ++i) elements_[kParts * t + i] = block.read(i, t);
    observe(block);
  }

  // Replaces the run's means by its true values, for `tokens` tokens of the batch from `group` on.
  template <class Stream>
  NOINLINE void code_run(Stream& stream, const StoredRows::Run& run, Index group, Index tokens) {
    for (Index t = group; t < group + tokens && Stream::kNeedsGrids; ++t)
      turn_run(rows_.values(t) + run.first, run.turn), level_run(rows_.variances(t) + run.first, run.turn);
    for (Index at = 0; at < run.size; at += kBlock) {
      if (run.type == GgmlType::f16) code_floats<Half>(stream, run, at, group, tokens);
      if (run.type == GgmlType::bf16) code_floats<Brain>(stream, run, at, group, tokens);
      if (run.type == GgmlType::q8_0) code_integers<GgmlType::q8_0>(stream, run, at, group, tokens);
      if (run.type == GgmlType::q4_0) code_integers<GgmlType::q4_0>(stream, run, at, group, tokens);
    }
    for (Index t = group; t < group + tokens; ++t) turn_run(rows_.values(t) + run.first, run.turn);
  }

  template <class E, class Stream>
  static INLINE void step(Stream& stream, Index lanes, const Grid* grids, I* elements) {
    const Step each(elements, lanes);
    if (lanes == kBlock && stream.has_room()) stream.template transfer<1, E>(each, 0, kParts, grids, elements);
    else stream.template transfer<0, E>(each, 0, kParts, grids, elements);
  }

  template <class E, class Stream>
  NOINLINE void code_floats(Stream& stream, const StoredRows::Run& run, Index at, Index group, Index tokens) {
    for (Index t = group; t < group + tokens; ++t) {
      float *const values = rows_.values(t) + run.first + at, *const variances = rows_.variances(t) + run.first + at;
      Grid grids[kParts];
      I elements[kParts];
      read_block(GgmlType::f16, run.block(at_ + t, at), elements);
      UNROLL for (int i = 0; i < kParts; ++i) grids[i] = E::grid(load(values + kWidth * i), load(variances + kWidth * i));
      step<E>(stream, kBlock, grids, elements);
      if (c_.mode == Mode::decode) write_block(GgmlType::f16, run.block(at_ + t, at), elements);
      UNROLL for (int i = 0; i < kParts; ++i) store(values + kWidth * i, E::value(elements[i]));
    }
  }

  template <GgmlType Type, class Stream>
  NOINLINE void code_integers(Stream& stream, const StoredRows::Run& run, Index at, Index group, Index tokens) {
    constexpr float kLowest = Type == GgmlType::q8_0 ? -127 : -8, kHighest = Type == GgmlType::q8_0 ? 127 : 7;
    alignas(64) float scales[kBlock], inverses[kBlock];
    code_scales<Type>(stream, run, at, group, tokens, scales);
    for (int i = 0; i < kBlock; i += kWidth) {
      const F scale = load(scales + i);
      store(inverses + i, 1.0f / (F)((I)max(magnitude(scale), splat(0x1p-24f)) | ((I)scale & INT32_MIN)));
    }
    for (Index t = group; t < group + tokens; ++t) {
      float *const values = rows_.values(t) + run.first + at, *const variances = rows_.variances(t) + run.first + at;
      const float inverse = inverses[t - group];
      Grid grids[kParts];
      I elements[kParts];
      read_block(Type, run.block(at_ + t, at), elements);
      UNROLL for (int i = 0; i < kParts; ++i) {
        const F mean = clamp(load(values + kWidth * i) * inverse, splat(kLowest), splat(kHighest));
        grids[i] = integer_grid(mean, load(variances + kWidth * i) * inverse * inverse), elements[i] += kIntegerZero;
      }
      step<Half>(stream, kBlock, grids, elements);
      UNROLL for (int i = 0; i < kParts; ++i) {  // Only a damaged stream needs the clamp.
        elements[i] = clamp(elements[i] - kIntegerZero, splat(-int32_t(kHighest) - 1), splat(int32_t(kHighest)));
        store(values + kWidth * i, to_float(elements[i]) * scales[t - group]);
      }
      if (c_.mode == Mode::decode) write_block(Type, run.block(at_ + t, at), elements);
    }
  }

  // A scale is the block's largest value over 127, or over -8. Here a lane is a token.
  template <GgmlType Type, class Stream>
  INLINE void code_scales(Stream& stream, const StoredRows::Run& run, Index at, Index group, Index tokens, float* scales) {
    constexpr bool kSigned = Type == GgmlType::q4_0;
    constexpr float kUnit = kSigned ? 1.0f / 8 : 1.0f / 127;
    const auto larger = [](F a, F b) { return max(a, b); };
    I bits[kParts] = {}, signs[kParts];
    Grid grids[kParts], sign_grids[kParts];
    for (Index t = 0; t < tokens; ++t) bits[t / kWidth][t % kWidth] = load_as<uint16_t>(run.block(at_ + group + t, at));
    for (int part = 0; part < kParts && Stream::kNeedsGrids; ++part) {
      F squares[kWidth], widest[kWidth], highest[kWidth], lowest[kWidth];
      for (int r = 0; r < kWidth; ++r) {
        const Index t = group + least(kWidth * part + r, tokens - 1);
        squares[r] = widest[r] = F{}, highest[r] = lowest[r] = splat(-0x1p60f);
        UNROLL for (int i = 0; i < kBlock; i += kWidth) {
          const F mean = load(rows_.values(t) + run.first + at + i), variance = load(rows_.variances(t) + run.first + at + i);
          squares[r] = max(squares[r], mean * mean + variance * 5.5f), widest[r] = max(widest[r], variance);
          highest[r] = max(highest[r], mean), lowest[r] = max(lowest[r], -mean);
        }
      }
      const F variance = max(reduce_each(widest, larger), splat(0x1p-60f));
      grids[part] = Half::grid(square_root(reduce_each(squares, larger)) * kUnit, variance * (kUnit * kUnit * 0.625f));
      if (!kSigned) continue;
      const F lead = (reduce_each(highest, larger) - reduce_each(lowest, larger)) / square_root(variance);
      sign_grids[part] = integer_grid(clamp(lead * 0.1875f, splat(-0.625f), splat(0.625f)) + 0.5f, F{});
    }
    if (kSigned) {
      UNROLL for (int i = 0; i < kParts; ++i) signs[i] = (bits[i] >> 15) + kIntegerZero, bits[i] &= 0x7fff;
      step<Half>(stream, tokens, sign_grids, signs);
    }
    step<Half>(stream, tokens, grids, bits);
    UNROLL for (int i = 0; i < kParts; ++i) {
      if (kSigned) bits[i] = (bits[i] & 0x7fff) | (signs[i] & 1) << 15;
      store(scales + kWidth * i, Half::value(bits[i]));
    }
    for (Index t = 0; t < tokens && c_.mode == Mode::decode; ++t) store(run.block(at_ + group + t, at), uint16_t(bits[t / kWidth][t % kWidth]));
  }

  StoredRows rows_;
  Buffer<int32_t> seen_;
  Buffer<float> shifts_;
};

// Rounds 32 floats to a block, with the scale that ggml would choose.
INLINE void round_block(GgmlType type, const float* values, uint8_t* block) {
  F x[kParts], highest = {}, lowest = {};
  I elements[kParts];
  UNROLL for (int i = 0; i < kParts; ++i) x[i] = clean(load(values + kWidth * i)), highest = max(highest, x[i]), lowest = max(lowest, -x[i]);
  if (is_quantised(type)) {
    const bool wide = type == GgmlType::q8_0;
    highest = max_across(highest), lowest = max_across(lowest);
    const I size = Half::round(magnitude(max(highest, lowest)) * (wide ? 1.0f / 127 : 1.0f / 8));
    const I sign = wide ? I{} : (highest > lowest) & 1;
    const F inverse = (F)((I)(1.0f / max(Half::value(size), splat(0x1p-24f))) | sign << 31);
    store(block, uint16_t(size[0] | sign[0] << 15));
    UNROLL for (int i = 0; i < kParts; ++i) elements[i] = nearest(clamp(x[i] * inverse, splat(wide ? -127.0f : -8.0f), splat(wide ? 127.0f : 7.0f)));
  } else {
    UNROLL for (int i = 0; i < kParts; ++i) elements[i] = type == GgmlType::f16 ? Half::round(x[i]) : Brain::round(x[i]);
  }
  write_block(type, block, elements);
}

// The counterpart of `emit` for ggml's types: the mean is written as floats, and then Hadamard-rotated and rounded.
inline void emit_ggml(const Layer& layer, Chunk& c) {
  constexpr Index kTokens = 32;
  const StoredRows rows(layer, c, kTokens);
  Layer stored = layer;
  stored.channels = rows.channels(0);
  for (Index first = 0; first < c.tokens; first += kTokens) {
    Chunk batch = c;
    batch.tokens = least(kTokens, c.tokens - first);
    batch.keys = {reinterpret_cast<uint8_t*>(rows.values(0)), 1, rows.count, 0, 4 * (rows.values(1) - rows.values(0))};
    batch.mean.data = c.mean[first], batch.cos.data = c.cos[first], batch.sin.data = c.sin[first];
    emit<ElementFormat<4, 8, 10, 13>>(stored, batch);
    for (Index channel = 0; channel < rows.count;) {
      const StoredRows::Run run = rows.run_of(channel);
      for (Index t = 0; t < batch.tokens; ++t) {
        turn_run(rows.values(t) + channel, run.turn);
        for (Index at = 0; at < run.size; at += kBlock) round_block(run.type, rows.values(t) + channel + at, run.block(first + t, at));
      }
      channel += run.size;
    }
  }
}

template <class Stream>
void code_ggml(const Layer& layer, const Chunk& chunk, Stream&& stream) { GgmlCoder(layer, chunk).code(stream); }

inline void code_ggml(const Layer& layer, Chunk& chunk) {
  if (chunk.mode == Mode::emit) emit_ggml(layer, chunk);
  if (chunk.mode == Mode::observe) code_ggml(layer, chunk, Observer<Half>(chunk));
  if (chunk.mode == Mode::encode) code_ggml(layer, chunk, Encoder<Half>(chunk, layer, 1, GgmlCoder::steps(chunk)));
  if (chunk.mode == Mode::decode) code_ggml(layer, chunk, Decoder<Half>(chunk, layer));
}
