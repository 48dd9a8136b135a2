// Entropy-codes one layer of one chunk, as kvdelta/kernels/reference/layer.py specifies. For each block of channels it
// refines the prediction, passes the elements through a Stream (streams.h), and takes their residuals and levels.

template <class W, class Stream>
class LayerCoder {
 public:
  LayerCoder(const Layer& layer, Chunk& chunk, Stream& stream)
      : layer_(layer), c_(chunk), stream_(stream), padded_(round_up(chunk.tokens, 3 * kWidth)),
        regresses_(layer.regression.outputs > 0), shift_(padded_ * kBlock), variance_(padded_),
        levels_((layer.history + layer.blocks) * padded_), scales_(regresses_ ? layer.blocks * padded_ : 0),
        activations_(regresses_ ? layer.blocks * padded_ * kBlock : 0), grids_(padded_ * kParts), elements_(padded_ * kParts) {
    levels_.clear(), scales_.clear(), activations_.clear();
    for (Index j = 0; j < layer.history; ++j) std::memcpy(levels_ + j * padded_, c_.history[j], c_.tokens * sizeof(int32_t));
  }

  void run() {
    for (block_ = 0; block_ < layer_.blocks; ++block_) {
      const BlockElements<W::kBytes> block(c_, layer_.channels + block_ * kBlock);
      regress();
      if (Stream::kNeedsGrids) expect_variance(), lay_grids();
      transfer(block);
      observe(block);
      if (regresses_ && block_ + 1 < layer_.blocks) quantize_residual();
    }
    stream_.finish();
  }

 private:
  NOINLINE void transfer(const BlockElements<W::kBytes>& block) {
    const Index step = c_.lanes / kBlock;
    Index t = 0;
    if (step == 1) t = transfer_whole_steps<1>(block);
    if (step == 2) t = transfer_whole_steps<2>(block);
    for (; t < c_.tokens; t += step)
      stream_.transfer(block, t, kParts * least(step, c_.tokens - t), grids_ + kParts * t, elements_ + kParts * t);
  }

  // Specialised for the usual 32 or 64 lanes, so that the loops have a length known at compile time.
  template <int Step>
  INLINE Index transfer_whole_steps(const BlockElements<W::kBytes>& block) {
    Index t = 0;
    for (; t + Step <= c_.tokens; t += Step) stream_.transfer(block, t, kParts * Step, grids_ + kParts * t, elements_ + kParts * t);
    return t;
  }

  // Sets `shift_`, the correction to this block's mean, by regression on the earlier blocks' residuals.
  NOINLINE void regress() {
    shift_.clear();
    if (!regresses_) return;
    const Index first = block_ * (block_ - 1) / 2;
    for (Index top = 0; top < c_.tokens; top += kTile)
      for (Index j = 0; j < block_; ++j)
        for (Index left = 0; left < kBlock; left += kColumns) {
          const Index column = (first + j) * kBlock + left;
          const float *rows = scales_ + j * padded_ + top, *columns = layer_.regression.scale + column;
          float* shift = shift_ + top * kBlock + left;
          tile_product(activations_ + (j * padded_ + top) * kBlock, layer_.regression, column, 1, [&](int r, int h, I sum) {
            float* at = shift + r * kBlock + kWidth * h;
            store(at, load(at) + to_float(sum) * rows[r] * load(columns + kWidth * h));
          });
        }
  }

  // Each token's variance, relative to the calibrated one, from the levels that it has shown so far.
  void expect_variance() {
    const int32_t* weights = layer_.level_weights + block_ * (layer_.history + layer_.blocks);
    for (Index t = 0; t < c_.tokens; t += kWidth) {
      U sum = {};
      for (Index j = 0; j < layer_.history + block_; ++j) sum += (U)load(levels_ + j * padded_ + t) * uint32_t(weights[j]);
      const I level = clamp((I)((U)((I)sum >> 12) + uint32_t(layer_.level_bias[block_])), splat(-4096), splat(4096));
      store(variance_ + t, (level + (127 << 7)) << 16);
    }
  }

  NOINLINE void lay_grids() {
    const Index at = block_ * kBlock, rotation = layer_.rotation[block_];
    F spread[kParts], inverse[kParts];
    for (int i = 0; i < kParts; ++i) spread[i] = load(c_.spread + at + kWidth * i), inverse[i] = 1.0f / load(c_.unit + at + kWidth * i);
    for (Index t = 0; t < c_.tokens; ++t) {
      const float* ahead = c_.mean[least(t + 8, c_.tokens - 1)] + at;
      __builtin_prefetch(ahead), __builtin_prefetch(ahead + 16);
      UNROLL for (int i = 0; i < kHalf; ++i) {
        const float *mean = c_.mean[t] + at + kWidth * i, *shift = shift_ + t * kBlock + kWidth * i;
        F x = load(mean) + load(shift), y = load(mean + 16) + load(shift + 16), vx = spread[i], vy = spread[i + kHalf];
        if (rotation >= 0) {
          const F cos = load(c_.cos[t] + rotation + kWidth * i), sin = load(c_.sin[t] + rotation + kWidth * i);
          const F rotated = x * cos - y * sin, cos2 = cos * cos, sin2 = sin * sin;
          y = y * cos + x * sin, x = rotated;
          vx = spread[i] * cos2 + spread[i + kHalf] * sin2, vy = spread[i + kHalf] * cos2 + spread[i] * sin2;
        }
        grids_[kParts * t + i] = grid(x, vx * variance_[t], inverse[i]);
        grids_[kParts * t + i + kHalf] = grid(y, vy * variance_[t], inverse[i + kHalf]);
      }
    }
  }

  // Only FP8 elements have a scale to divide by.
  static INLINE Grid grid(F mean, F variance, F inverse) {
    return W::kBytes == 1 ? W::grid(mean * inverse, variance * inverse * inverse) : W::grid(mean, variance);
  }

  INLINE F value(Index t, int part) const {
    const F x = W::value(elements_[kParts * t + part]);
    return W::kBytes == 1 ? x * load(c_.unit + block_ * kBlock + kWidth * part) : x;
  }

  // Computes the block's residuals and levels. It reuses `shift_` to pass the standardised residual to
  // quantize_residual.
  NOINLINE void observe(const BlockElements<W::kBytes>& block) {
    const Index at = block_ * kBlock, rotation = layer_.rotation[block_];
    F gain[kParts];
    int32_t active = 0;
    for (int i = 0; i < kParts; ++i) {
      for (int lane = 0; lane < kWidth; ++lane) gain[i][lane] = 256.0f / __builtin_sqrtf(c_.spread[at + kWidth * i + lane]);
      active -= wide_sum(block.active[i]);
    }
    int32_t* levels = levels_ + (layer_.history + block_) * padded_;
    for (Index t = 0; t < c_.tokens; ++t) {
      F x[kParts];
      UNROLL for (int i = 0; i < kParts; ++i) x[i] = value(t, i);
      if (rotation >= 0)
        UNROLL for (int i = 0; i < kHalf; ++i) {
          const F cos = load(c_.cos[t] + rotation + kWidth * i), sin = load(c_.sin[t] + rotation + kWidth * i);
          const F rotated = x[i] * cos + x[i + kHalf] * sin;
          x[i + kHalf] = x[i + kHalf] * cos - x[i] * sin, x[i] = rotated;
        }
      I surprise = {};
      UNROLL for (int i = 0; i < kParts; ++i) {
        const F mean = load(c_.mean[t] + at + kWidth * i), residual = (F)((I)clean(x[i] - mean) & block.active[i]);
        store(c_.residual[t] + at + kWidth * i, c_.absorb ? mean + residual : residual);
        float* shift = shift_ + t * kBlock + kWidth * i;
        const F size = magnitude(clean(residual - load(shift))) * gain[i];
        store(shift, clean(residual * load(layer_.residual_gain + at + kWidth * i)));
        surprise += nearest(min(size, splat(0x1p22f))) & block.active[i];
      }
      levels[t] = sum_across(surprise)[0];
    }
    for (Index t = 0; t < c_.tokens; t += kWidth)  // A float's bits are a piecewise linear logarithm.
      store(levels + t, ((I)(to_float(load(levels + t) + 1) / float(most(active, 1))) >> 15) - (135 << 8));
    std::memcpy(c_.levels[block_], levels, c_.tokens * sizeof(int32_t));
  }

  NOINLINE void quantize_residual() {
    for (Index t = 0; t < c_.tokens; t += kWidth)
      quantize_blocks(shift_ + t * kBlock, activations_ + (block_ * padded_ + t) * kBlock, scales_ + block_ * padded_ + t);
  }

  const Layer& layer_;
  Chunk& c_;
  Stream& stream_;
  const Index padded_;
  const bool regresses_;
  Index block_ = 0;
  Buffer<float> shift_, variance_;
  Buffer<int32_t> levels_;
  Buffer<float> scales_;
  Buffer<uint8_t> activations_;
  Buffer<Grid> grids_;
  Buffer<I> elements_;
};

template <class W, class Stream>
void code_chunk(const Layer& layer, Chunk& chunk, Stream&& stream) {
  LayerCoder<W, Stream>(layer, chunk, stream).run();
}

// Rotates the mean, and writes it to the cache rounded to the nearest finite elements.
template <class W>
void emit(const Layer& layer, Chunk& c) {
  for (Index at = 0; at < layer.blocks * kBlock; at += kBlock) {
    const BlockElements<W::kBytes> block(c, layer.channels + at);
    const Index rotation = layer.rotation[at / kBlock];
    for (int i = 0; i < kHalf; ++i) {
      const Index first = at + kWidth * i, second = first + kBlock / 2;
      const F first_inverse = 1.0f / load(c.unit + first), second_inverse = 1.0f / load(c.unit + second);
      for (Index t = 0; t < c.tokens; ++t) {
        F x = load(c.mean[t] + first), y = load(c.mean[t] + second);
        if (rotation >= 0) {
          const F cos = load(c.cos[t] + rotation + kWidth * i), sin = load(c.sin[t] + rotation + kWidth * i);
          const F rotated = x * cos - y * sin;
          y = y * cos + x * sin, x = rotated;
        }
        if (W::kBytes == 1) x *= first_inverse, y *= second_inverse;
        block.write(i, t, W::round(clean(x))), block.write(i + kHalf, t, W::round(clean(y)));
      }
    }
  }
}

void code(const Layer& layer, Chunk* chunks, Index count, int threads) {
  share(count, threads, [&](Tasks& tasks) {
    for (Index task; tasks.take(task);) {
      Chunk& chunk = chunks[task];
      with_format(chunk.format, [&](auto format) {
        using W = decltype(format);
        if (chunk.mode == Mode::emit) emit<W>(layer, chunk);
        if (chunk.mode == Mode::observe) code_chunk<W>(layer, chunk, Observer<W>(chunk));
        if (chunk.mode == Mode::encode) code_chunk<W>(layer, chunk, Encoder<W>(chunk, layer));
        if (chunk.mode == Mode::decode) code_chunk<W>(layer, chunk, Decoder<W>(chunk, layer));
      });
    }
  });
}
