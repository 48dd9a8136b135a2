// The model behind one layer of one chunk, as kvdelta/kernels/reference/layer.py specifies. For a block of channels it
// refines the prediction, passes the elements through a Stream (streams.h), and takes their residuals and levels.
//
// Tokens share nothing but the stream. So a LayerCoder covers any run of a chunk's tokens, and works through it a batch
// at a time. chunks.h decides in what order, and on which thread.

constexpr Index kTokenStep = 3 * kWidth;  // A batch's size is a multiple of this: whole vectors of tokens, and whole tiles.

template <class W>
class LayerCoder {
 public:
  using Block = BlockElements<W::kBytes>;

  // Prepares to code `tokens` tokens of the chunk, from `first` on, in batches of at most `batch`.
  LayerCoder(const Layer& layer, const Chunk& chunk, Index first, Index tokens, Index batch)
      : layer_(layer), c_(chunk), first_(first), tokens_(tokens), batch_(round_up(batch, kTokenStep)), padded_(round_up(tokens, batch_)),
        regresses_(layer.regression.outputs > 0), shift_(batch_ * kBlock), variance_(batch_),
        levels_((layer.history + layer.blocks) * padded_), scales_(regresses_ ? layer.blocks * padded_ : 0),
        activations_(regresses_ ? layer.blocks * padded_ * kBlock : 0), grids_(batch_ * kParts), elements_(batch_ * kParts) {
    shift_.clear(), levels_.clear(), scales_.clear(), elements_.clear();
    if (regresses_) std::memset(activations_ + row_of(0, padded_ - batch_) * kBlock, 0, layer.blocks * batch_ * kBlock);  // A tile may pass the last token.
    for (Index j = 0; j < layer.history; ++j) std::memcpy(levels_ + j * padded_, c_.history[j] + first, tokens * sizeof(int32_t));
  }

  // Starts the batch that is `offset` tokens into the run, and says what to expect of its elements in this block.
  void expect(Index index, const Block& block, Index offset, bool needs_grids) {
    block_ = index, offset_ = offset, at_ = first_ + offset, count_ = least(batch_, tokens_ - offset);
    if (regresses_) regress();
    if (!needs_grids) return;
    expect_variance();
    if (regresses_ || layer_.rotation[block_] >= 0 || c_.mean.stride) lay_grids<false>(block);
    else lay_grids<true>(block);
  }

  template <class Stream>
  NOINLINE void transfer(const Block& block, Stream& stream) {
    const Index step = c_.lanes / kBlock;
    Index t = 0;
    if (block.dense) {  // Specialised for the usual numbers of lanes, so that loops have a length known at compile time.
      if (step == 1) t = transfer_usual<1>(block, stream, 1);
      else if (step == 2) t = transfer_usual<2>(block, stream, 2);
      else if (step == 4) t = transfer_usual<4>(block, stream, 4);
      else if (step % 4 == 0) t = transfer_usual<4>(block, stream, step);
    }
    for (; t < count_; t += step)
      stream.template transfer<0>(block, at_ + t, kParts * least(step, count_ - t), grids_ + kParts * t, elements_ + kParts * t);
  }

  // Ends the batch.
  void observe(const Block& block) {
    if (regresses_ || c_.residual.data || layer_.rotation[block_] >= 0) take_residuals<false>(block);
    else take_residuals<true>(block);
    if (regresses_ && block_ + 1 < layer_.blocks) quantize_residual();
  }

 protected:
  template <int Group, class Stream>
  INLINE Index transfer_usual(const Block& block, Stream& stream, Index step) {
    Index t = 0;
    for (; t + step <= count_ && stream.has_room(); t += step)
      stream.template transfer<Group>(block, at_ + t, kParts * step, grids_ + kParts * t, elements_ + kParts * t);
    return t;
  }

  // Where a block of the batch at `offset` starts in `scales_` and `activations_`. Regression reads a batch's blocks in turn.
  INLINE Index row_of(Index block, Index offset) const { return offset * layer_.blocks + block * batch_; }

  // Sets `shift_`, the correction to this block's mean, by regression on the earlier blocks' residuals.
  NOINLINE void regress() {
    std::memset(shift_, 0, round_up(count_, kTokenStep) * kBlock * sizeof(float));
    const Weights weights = layer_.regression;
    const Index first = block_ * (block_ - 1) / 2 * kBlock, count = count_, batch = batch_;
    const uint8_t* activations = activations_ + row_of(0, offset_) * kBlock;
    const float* scales = scales_ + row_of(0, offset_);
    float* const shifts = shift_;
    for (Index start = first, stop = first + block_ * kBlock; start < stop; start += kBlock, activations += batch * kBlock, scales += batch)
      for (Index left = 0; left < kBlock; left += kColumns)
        regress_columns(activations, scales, count, weights, start + left, shifts + left);
  }

  // Adds one earlier block's part to kColumns of the shifts of `count` tokens, whose scales are `rows`.
  static INLINE void regress_columns(const uint8_t* activations, const float* rows, Index count, const Weights& weights, Index column, float* shift) {
    const float* const columns = weights.scale + column;
    if (!lanes_set(((I)load(columns) | (I)load(columns + kWidth)) != 0)) return;  // The fit dropped this pair of blocks.
    for (const float* const end = rows + count; rows < end; rows += kTile, activations += kTileBytes, shift += kTile * kBlock) {
      F x[kTile][2];
      tile_product(activations, weights, column, 1, [&](int r, int h, I sum) { x[r][h] = (F)sum, settle(x[r][h]); });
      // Each stage covers the whole tile before the next starts, so that no instruction waits for the one before.
      const auto stage = [&](auto step) __attribute__((always_inline)) {
        UNROLL for (int r = 0; r < kTile; ++r) x[r][0] = step(x[r][0], r, 0), x[r][1] = step(x[r][1], r, kWidth), settle(x[r][0]), settle(x[r][1]);
      };
      stage([&](F sum, int, int) { return to_float((I)sum); });
      stage([&](F sum, int r, int) { return sum * rows[r]; });
      stage([&](F sum, int, int at) { return sum * load(columns + at); });
      stage([&](F sum, int r, int at) { return sum + load(shift + r * kBlock + at); });
      UNROLL for (int r = 0; r < kTile; ++r) store(shift + r * kBlock, x[r][0]), store(shift + r * kBlock + kWidth, x[r][1]);
    }
  }

  // Computes each token's variance, relative to the calibrated one, from the levels that it has shown so far.
  void expect_variance() {
    const int32_t* weights = layer_.level_weights + block_ * (layer_.history + layer_.blocks);
    Index first = 0;
    while (first < layer_.history + block_ && !weights[first]) ++first;
    for (Index t = 0; t < count_; t += kWidth) {
      U sum = {};
      for (Index j = first; j < layer_.history + block_; ++j) sum += (U)load(levels_ + j * padded_ + offset_ + t) * uint32_t(weights[j]);
      const I level = clamp((I)((U)((I)sum >> 12) + uint32_t(layer_.level_bias[block_])), splat(-4096), splat(4096));
      store(variance_ + t, (level + (127 << 7)) << 16);
    }
  }

  // With `Steady`, every token has the same mean, so the compiler can take that part of the work out of the loop.
  template <bool Steady>
  NOINLINE void lay_grids(const Block& block) {
    const Index at = block_ * kBlock, rotation = Steady ? -1 : layer_.rotation[block_], count = count_, first = at_;
    const Rows<const float> means = c_.mean, cosines = c_.cos, sines = c_.sin;
    const float *const shifts = shift_, *const variances = variance_;
    Grid* const grids = grids_;
    F spread[kParts], inverse[kParts], steady[kParts];
    for (int i = 0; i < kParts; ++i) {
      spread[i] = load(c_.spread + at + kWidth * i), steady[i] = load(means[0] + at + kWidth * i) + 0.0f;
      inverse[i] = W::kBytes == 1 ? 1.0f / load(c_.unit + at + kWidth * i) : F{};
    }
    for (Index t = 0; t < count; ++t) {
      const float variance = variances[t];
      block.prefetch(first + t);
      if (!Steady) __builtin_prefetch(means[first + t] + at + kBlock, 0, 2), __builtin_prefetch(means[first + t] + at + kBlock + 16, 0, 2);
      F expected[kParts], spreads[kParts];
      UNROLL for (int i = 0; i < kHalf; ++i) {
        const float *mean = means[first + t] + at + kWidth * i, *shift = shifts + t * kBlock + kWidth * i;
        F x = Steady ? steady[i] : load(mean) + load(shift), y = Steady ? steady[i + kHalf] : load(mean + 16) + load(shift + 16);
        F vx = spread[i], vy = spread[i + kHalf];
        if (rotation >= 0) {
          const F cos = load(cosines[first + t] + rotation + kWidth * i), sin = load(sines[first + t] + rotation + kWidth * i);
          const F rotated = x * cos - y * sin, cos2 = cos * cos, sin2 = sin * sin;
          y = y * cos + x * sin, x = rotated;
          vx = spread[i] * cos2 + spread[i + kHalf] * sin2, vy = spread[i + kHalf] * cos2 + spread[i] * sin2;
        }
        expected[i] = x, expected[i + kHalf] = y, spreads[i] = vx * variance, spreads[i + kHalf] = vy * variance;
      }
      UNROLL for (int i = 0; i < kParts; ++i) grids[kParts * t + i] = grid(expected[i], spreads[i], inverse[i]);
    }
  }

  // Only FP8 elements have a scale to divide by.
  static INLINE Grid grid(F mean, F variance, F inverse) {
    return W::kBytes == 1 ? W::grid(mean * inverse, variance * inverse * inverse) : W::grid(mean, variance);
  }

  // Computes the block's residuals and levels. It reuses `shift_` to pass the standardised residual to
  // quantize_residual. With `LevelsOnly`, there is no rotation and no regression, and the residuals are not stored.
  template <bool LevelsOnly>
  NOINLINE void take_residuals(const Block& block) {
    const Index at = block_ * kBlock, rotation = LevelsOnly ? -1 : layer_.rotation[block_], count = count_, first = at_;
    const Rows<const float> means = c_.mean, cosines = c_.cos, sines = c_.sin;
    const Rows<float> residuals = c_.residual;
    const bool regresses = !LevelsOnly && regresses_, absorb = c_.absorb;
    float* const shifts = shift_;
    I* const elements = elements_;
    F gain[kParts], unit[kParts], standard[kParts];
    I active[kParts], counted = {};
    for (int i = 0; i < kParts; ++i) {
      gain[i] = 256.0f / square_root(load(c_.spread + at + kWidth * i));
      unit[i] = load(c_.unit + at + kWidth * i), standard[i] = load(layer_.residual_gain + at + kWidth * i);
      counted -= active[i] = block.active[i];
    }
    for (Index t = 0; t < count; ++t) {
      F x[kParts];
      UNROLL for (int i = 0; i < kParts; ++i) x[i] = W::kBytes == 1 ? W::value(elements[kParts * t + i]) * unit[i] : W::value(elements[kParts * t + i]);
      if (rotation >= 0)
        UNROLL for (int i = 0; i < kHalf; ++i) {
          const F cos = load(cosines[first + t] + rotation + kWidth * i), sin = load(sines[first + t] + rotation + kWidth * i);
          const F rotated = x[i] * cos + x[i + kHalf] * sin;
          x[i + kHalf] = x[i + kHalf] * cos - x[i] * sin, x[i] = rotated;
        }
      I surprise = {};
      UNROLL for (int i = 0; i < kParts; ++i) {
        const F mean = load(means[first + t] + at + kWidth * i);
        F residual = (F)((I)clean(x[i] - mean) & active[i]);
        if (!LevelsOnly && residuals.data) store(residuals[first + t] + at + kWidth * i, absorb ? mean + residual : residual);
        if (regresses) {
          float* shift = shifts + t * kBlock + kWidth * i;
          const F standardised = clean(residual * standard[i]);
          residual = clean(residual - load(shift));
          store(shift, standardised);
        }
        surprise += nearest(min(magnitude(residual) * gain[i], splat(0x1p22f))) & active[i];
      }
      elements[t] = surprise;  // These elements have been read, so their memory is reused.
    }
    int32_t* levels = levels_ + (layer_.history + block_) * padded_ + offset_;
    const float channels = float(most(sum_across(counted)[0], 1));
    for (Index t = 0; t < count; t += kWidth) {
      I each[kWidth];
      UNROLL for (int r = 0; r < kWidth; ++r) each[r] = elements[t + r];
      const I sums = reduce_each(each, [](I a, I b) { return a + b; });
      store(levels + t, ((I)(to_float(sums + 1) / channels) >> 15) - (135 << 8));  // A float's bits are a piecewise linear logarithm.
    }
    std::memcpy(c_.levels[block_] + first, levels, count * sizeof(int32_t));
  }

  NOINLINE void quantize_residual() {
    for (Index t = 0, row = row_of(block_, offset_); t < count_; t += kWidth)
      quantize_blocks(shift_ + t * kBlock, activations_ + (row + t) * kBlock, scales_ + row + t);
  }

  const Layer& layer_;
  const Chunk& c_;
  const Index first_, tokens_, batch_, padded_;
  const bool regresses_;
  Index block_ = 0;
  Index offset_ = 0, at_ = 0, count_ = 0;  // Where the batch starts in the run and in the chunk, and its tokens.
  Buffer<float> shift_, variance_;
  Buffer<int32_t> levels_;
  Buffer<float> scales_;
  Buffer<uint8_t> activations_;
  Buffer<Grid> grids_;
  Buffer<I> elements_;
};

// Rotates the mean, and writes it to the cache rounded to the nearest finite elements. It goes token by token, so that the
// means are read in the order in which they lie.
template <class W>
void emit(const Layer& layer, Chunk& c) {
  Buffer<BlockElements<W::kBytes>> blocks(layer.blocks);
  Buffer<float> inverses(layer.blocks * kBlock);
  for (Index b = 0; b < layer.blocks; ++b) new (blocks + b) BlockElements<W::kBytes>(c, layer.channels + b * kBlock);
  for (Index i = 0; i < layer.blocks * kBlock; i += kWidth) store(inverses + i, 1.0f / load(c.unit + i));
  for (Index t = 0; t < c.tokens; ++t) {
    const float *const mean = c.mean[t], *const cosines = c.cos[t], *const sines = c.sin[t];
    for (Index b = 0; b < layer.blocks; ++b)
      UNROLL for (int i = 0; i < kHalf; ++i) {
        const Index first = b * kBlock + kWidth * i, second = first + kBlock / 2, rotation = layer.rotation[b];
        F x = load(mean + first), y = load(mean + second);
        if (rotation >= 0) {
          const F cos = load(cosines + rotation + kWidth * i), sin = load(sines + rotation + kWidth * i);
          const F rotated = x * cos - y * sin;
          y = y * cos + x * sin, x = rotated;
        }
        if (W::kBytes == 1) x *= load(inverses + first), y *= load(inverses + second);
        blocks[b].write(i, t, W::round(clean(x))), blocks[b].write(i + kHalf, t, W::round(clean(y)));
      }
  }
}
