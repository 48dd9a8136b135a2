// Attention over fixed-width codes, in place (kvdelta/kernels/codes.py). Keys are rebuilt a span of tokens at a time,
// and values are summed as codes. No probability of the coder depends on it, so back ends may differ by rounding.

using Bytes = uint8_t __attribute__((vector_size(kBlock)));

// Converts a row's planes into a byte for each code, with 128 added.
class PlaneReader {
 public:
  PlaneReader(const Planes& planes, Index first_byte)
      : blocks(most(round_up(planes.counts[0], kBlock) / kBlock, 1)), zeros_(blocks), ends_(blocks), pieces_(blocks * kPlanes) {
    Index count = 0;
    for (Index block = 0; block < blocks; ++block) {
      Bytes zeros = Bytes{} + 128;
      for (Index plane = 0, at = first_byte; plane < kPlanes && planes.counts[plane] > block * kBlock; at += planes.counts[plane++] / 8) {
        Piece& piece = pieces_[count++];
        piece.at = at + block * kBlock / 8;
        for (Index i = 0; i < kBlock; ++i) piece.weights[i] = block * kBlock + i < planes.counts[plane] ? 2 << plane : 0;
        zeros -= piece.weights >> 1;
      }
      zeros_[block] = zeros, ends_[block] = count;
    }
  }

  // It may read three bytes past the planes.
  INLINE Bytes read(const uint8_t* row, Index block) const {
    using Words = uint32_t __attribute__((vector_size(kBlock)));
#define EIGHT(x) x, x, x, x, x, x, x, x
#define BITS 1, 2, 4, 8, 16, 32, 64, 128
    constexpr Bytes bits = {BITS, BITS, BITS, BITS};
    Bytes codes = zeros_[block];
    for (Index i = block ? ends_[block - 1] : 0; i < ends_[block]; ++i) {
      const Bytes copies = (Bytes)(Words{} + load_as<uint32_t>(row + pieces_[i].at));
      const Bytes spread = __builtin_shufflevector(copies, copies, EIGHT(0), EIGHT(1), EIGHT(18), EIGHT(19));
      codes += (Bytes)((spread & bits) == bits) & pieces_[i].weights;
    }
    return codes;
  }

  const Index blocks;

 private:
  struct Piece { Bytes weights; Index at; };  // One plane of one block.
  Buffer<Bytes> zeros_;
  Buffer<Index> ends_;
  Buffer<Piece> pieces_;
};

INLINE float scale_of(uint8_t index) {
  const int32_t bits = (index - 128) * (1 << 19) + (127 << 23);
  return load_as<float>(&bits);
}

INLINE F widen(const uint8_t* codes) {
#if defined(__AVX512F__)
  return to_float((I)_mm512_cvtepu8_epi32(load_as<__m128i>(codes)) - 128);
#elif defined(__AVX2__)
  return to_float((I)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)codes)) - 128);
#else
  using Eight = uint8_t __attribute__((vector_size(8)));
  return to_float(__builtin_convertvector(load_as<Eight>(codes), I) - 128);
#endif
}

// One thread's running softmax, for every query.
class CodeAttender {
 public:
  explicit CodeAttender(const CodeAttention& a)
      : a_(a), m_(a.model), dim_(2 * m_.pairs), count_(m_.heads * a.per_head), row_bytes_(m_.row_bytes()),
        key_reader_(m_.keys, 0), value_reader_(m_.values, m_.keys.bytes()), components_(value_reader_.blocks * kBlock),
        rows_(kCodeSpan * row_bytes_ + 4), tiles_(kCodeSpan * m_.weights.inputs), keys_(kCodeSpan * m_.weights.outputs),
        values_(kCodeSpan * components_), bias_(m_.weights.outputs), turn_(dim_), turned_(dim_), weights_(2 * kCodeSpan) {
    rows_.clear(), weights_.clear();
  }

  void run(Index run, Index first_chunk, Index last_chunk) {
    top_ = a_.top + run * count_, total_ = a_.total + run * count_, sums_ = a_.sums + run * count_ * (components_ + m_.value_dim);
    for (Index q = 0; q < count_; ++q) top_[q] = kMasked, total_[q] = 0;
    std::memset(sums_, 0, count_ * (components_ + m_.value_dim) * sizeof(float));
    for (Index chunk = first_chunk; chunk < last_chunk; ++chunk) {
      mean_ = reinterpret_cast<const int8_t*>(a_.streams[chunk]);
      for (Index i = 0; i < m_.weights.outputs; ++i) bias_[i] = m_.centre[i] + mean_[m_.places[i]] * m_.unit[i];
      const Index start = a_.bounds[chunk], tokens = a_.bounds[chunk + 1] - start;
      for (Index i = 0; i < m_.pairs; ++i) {
        const double angle = double(start) * m_.frequencies[i];
        turn_[i] = float(__builtin_cos(angle)), turn_[m_.pairs + i] = float(__builtin_sin(angle));
      }
      for (Index at = 0; at < tokens; at += kCodeSpan) {
        const Index count = least(kCodeSpan, tokens - at);
        std::memcpy(rows_, a_.streams[chunk] + m_.channels + at * row_bytes_, count * row_bytes_);
        unpack(round_up(count, kTile)), rebuild_keys(round_up(count, kTile));
        for (Index q = 0; q < count_; q += 2) {
          score(q, count, weights_);
          if (q + 1 < count_) score(q + 1, count, weights_ + kCodeSpan);
          mix(q, count);
        }
        rotate(turn_, m_.turns + kCodeSpan * dim_, 1.0f, turn_);
      }
    }
  }

 private:
  // `turn` holds RoPE's cosines and then its sines.
  INLINE void rotate(const float* x, const float* turn, float sign, float* out) const {
    for (Index i = 0; i < m_.pairs; i += kWidth) {
      const F first = load(x + i), second = load(x + m_.pairs + i), cos = load(turn + i), sin = load(turn + m_.pairs + i) * sign;
      store(out + i, first * cos - second * sin), store(out + m_.pairs + i, second * cos + first * sin);
    }
  }

  NOINLINE void unpack(Index count) {
    for (Index t = 0; t < count; ++t) {
      const uint8_t* row = rows_ + t * row_bytes_;
      for (Index block = 0; block < key_reader_.blocks; ++block)
        store(tiles_ + (t - t % kTile) * m_.weights.inputs + block * kTileBytes + t % kTile * kBlock, key_reader_.read(row, block));
      const float scale = scale_of(row[row_bytes_ - 1]);
      for (Index block = 0; block < value_reader_.blocks; ++block) {
        uint8_t codes[kBlock];
        store(codes, value_reader_.read(row, block));
        UNROLL for (int j = 0; j < kParts; ++j) store(values_ + t * components_ + block * kBlock + j * kWidth, widen(codes + j * kWidth) * scale);
      }
    }
  }

  // Keys are rotated only by their place in the span. Queries are rotated back by the span's own position instead.
  NOINLINE void rebuild_keys(Index count) {
    const Index width = m_.weights.outputs;
    float scales[kCodeSpan];
    for (Index t = 0; t < count; ++t) scales[t] = scale_of(rows_[(t + 1) * row_bytes_ - 2]);
    for (Index column = 0; column < width; column += kColumns)
      for (Index top = 0; top < count; top += kTile) {
        Tile sum;
        sum_tile(tiles_ + top * m_.weights.inputs, m_.weights, column, sum);
        UNROLL for (int h = 0; h < 2; ++h) {
          const F scale = load(m_.weights.scale + column + h * kWidth), bias = load(bias_ + column + h * kWidth);
          UNROLL for (int r = 0; r < kTile; ++r) store(keys_ + (top + r) * width + column + h * kWidth, to_float(sum[r][h]) * scales[top + r] * scale + bias);
        }
      }
    for (Index t = 0; t < count; ++t)
      for (float* key = keys_ + t * width; key < keys_ + (t + 1) * width; key += dim_) rotate(key, m_.turns + t * dim_, 1.0f, key);
    std::memset(keys_ + count * width, 0, (round_up(count, kWidth) - count) * width * sizeof(float));
  }

  // Stores each token's weight, and rescales the query's running sums to the new highest score.
  NOINLINE void score(Index q, Index count, float* weights) {
    const Index head = q / a_.per_head, width = m_.weights.outputs;
    rotate(a_.queries + q * dim_, turn_, -1.0f, turned_);
    F top = splat(top_[q]), total = {};
    for (Index t = 0; t < count; t += kWidth) {
      F sums[kWidth] = {};
      for (Index i = 0; i < dim_; i += kWidth) {
        const F x = load(turned_ + i);
        UNROLL for (int j = 0; j < kWidth; ++j) sums[j] += x * load(keys_ + (t + j) * width + head * dim_ + i);
      }
      const F scores = (F)select(lanes_before(count, t), (I)reduce_each(sums, [](F a, F b) { return a + b; }), (I)splat(kMasked));
      store(weights + t, scores), top = max(top, scores);
    }
    top = max_across(top);
    const auto weight = [&](F score) { return (F)((I)power_of_two(max(score - top, splat(-40.0f))) & (score - top > -40.0f)); };
    for (Index t = 0; t < count; t += kWidth) store(weights + t, weight(load(weights + t))), total += load(weights + t);
    float *sums = sums_ + q * (components_ + m_.value_dim), added = 0;
    if (top[0] > top_[q]) {
      const float shrink = weight(splat(top_[q]))[0];
      for (Index i = 0; i < components_ + m_.value_dim; ++i) sums[i] *= shrink;
      top_[q] = top[0], total_[q] *= shrink;
    }
    for (int j = 0; j < kWidth; ++j) added += total[j];
    total_[q] += added;
    const int8_t* __restrict mean = mean_ + m_.channels - (m_.heads - head) * m_.value_dim;
    for (Index i = 0, dim = m_.value_dim; i < dim; ++i) sums[components_ + i] += added * mean[i];
  }

  // Two queries share each load of the values.
  NOINLINE void mix(Index q, Index count) {
    for (Index column = 0; column < components_; column += kBlock) {
      F sums[2][kParts] = {};
      for (Index t = 0; t < count; ++t)
        UNROLL for (int j = 0; j < kParts; ++j) {
          const F x = load(values_ + t * components_ + column + j * kWidth);
          sums[0][j] += x * weights_[t], sums[1][j] += x * weights_[kCodeSpan + t];
        }
      UNROLL for (int k = 0; k < 2; ++k)
        UNROLL for (int j = 0; j < kParts; ++j)
          if (float* to = sums_ + (q + k) * (components_ + m_.value_dim) + column + j * kWidth; q + k < count_) store(to, load(to) + sums[k][j]);
    }
  }

  const CodeAttention& a_;
  const CodeModel& m_;
  const Index dim_, count_, row_bytes_;
  const PlaneReader key_reader_, value_reader_;
  const Index components_;
  Buffer<uint8_t> rows_, tiles_;
  Buffer<float> keys_, values_, bias_, turn_, turned_, weights_;
  const int8_t* mean_ = nullptr;
  float *top_ = nullptr, *total_ = nullptr, *sums_ = nullptr;
};

void attend_codes(const CodeAttention& a, int threads) {
  share(a.runs, threads, [&](Tasks& tasks) {
    CodeAttender attender(a);
    for (Index run; tasks.take(run);) attender.run(run, a.chunks * run / a.runs, a.chunks * (run + 1) / a.runs);
  });
}
