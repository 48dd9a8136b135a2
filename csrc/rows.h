// Row-wise operations: RMS, the Hadamard transform and quantising to int8. A row's length is a multiple of kBlock.

constexpr float kSmallestPeak = 0x1p-20f;

// Copies `width` floats and pads them with zeros to `padded`.
INLINE void fetch_row(float* row, const float* from, Index width, Index padded) {
  std::memcpy(row, from, width * sizeof(float));
  for (Index i = width; i < padded; ++i) row[i] = 0;
}

INLINE void clean_row(float* row, Index width) {
  for (Index i = 0; i < width; i += kWidth) store(row + i, clean(load(row + i)));
}

INLINE float row_peak(const float* row, Index width) {
  F peak = splat(kSmallestPeak);
  for (Index i = 0; i < width; i += kWidth) peak = max(peak, magnitude(load(row + i)));
  return max_across(peak)[0];
}

// Returns the root mean square of a clean row's first `count` values, from an exact sum of 12-bit squares.
inline float row_rms(const float* row, Index width, Index count, float epsilon) {
  const float gain = 4096.0f / row_peak(row, width);
  int64_t total = 0;
  for (Index start = 0; start < width; start += 512) {
    I sum = {};
    for (Index i = start; i < least(start + 512, width); i += kWidth) {
      const I q = nearest(load(row + i) * gain);
      sum += q * q;
    }
    total += wide_sum(sum);
  }
  return __builtin_sqrtf(static_cast<float>(total) / static_cast<float>(count) / (gain * gain) + epsilon);
}

template <int Distance>
INLINE F butterfly(F x) { return exchange<Distance>(x) + (F)((I)x ^ (((kLane & Distance) != 0) & INT32_MIN)); }

// The unnormalised Walsh-Hadamard transform of each run of `size` values: 1, or a power of two from 32 up.
inline void hadamard(float* row, Index width, Index size) {
  if (size == 1) return;
  for (Index i = 0; i < width; i += 32) {
    F v[4];
    UNROLL for (int j = 0; j < kParts; ++j) v[j] = butterfly<4>(butterfly<2>(butterfly<1>(load(row + i + kWidth * j))));
    if (kWidth > 8) {
      const F a = butterfly<8>(v[0]), b = butterfly<8>(v[1]);
      store(row + i, a + b), store(row + i + 16, a - b);
    } else {
      const F a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
      store(row + i, a + c), store(row + i + 8, b + d), store(row + i + 16, a - c), store(row + i + 24, b - d);
    }
  }
  for (Index half = 32; half < size; half *= 2)
    for (Index start = 0; start < width; start += 2 * half)
      for (Index i = start; i < start + half; i += kWidth) {
        const F a = load(row + i), b = load(row + i + half);
        store(row + i, a + b), store(row + i + half, a - b);
      }
}

INLINE F lane_energies(const float* block, F fine) {
  F sum = {};
  UNROLL for (int j = 0; j < kParts; ++j) {
    const F q = to_float(nearest(load(block + kWidth * j) * fine));
    sum += q * q;
  }
  return sum;
}

// Returns the squared norms of a block's two sets of 16, in lanes 0 and 2. They are whole numbers up to 2^24, so exact.
INLINE F group_energies(const float* block, F fine) {
  F sum = lane_energies(block, fine);
  if (kWidth > 8) sum += exchange<8>(sum);
  sum += exchange<1>(sum);
  return sum + exchange<4>(sum);
}

template <bool IsWeight>
INLINE F limited_gain(F fine, F energy) {
  return fine * min((IsWeight ? 160.0f : 197.0f) / square_root(energy), splat(127.0f / 1024));
}

// Returns the factor that takes a row to int8 within the limits that tiles.h relies on.
template <bool IsWeight>
INLINE float int8_gain(const float* row, Index width) {
  F peak = splat(kSmallestPeak);
  for (Index i = 0; i < width; i += kWidth) {
    const F x = load(row + i);
    peak = max(peak, magnitude(x));
    if (IsWeight) peak = max(peak, magnitude(x + exchange<1>(x)));
  }
  const F fine = 1024.0f / max_across(peak);
  F energy = splat(1.0f);
  for (Index i = 0; i < width; i += kBlock) energy = max(energy, group_energies(row + i, fine));
  return limited_gain<IsWeight>(fine, max(energy, exchange<2>(energy)))[0];
}

INLINE void write_block(const float* block, float gain, void* out, uint8_t flip) {
  I q[kParts];
  UNROLL for (int j = 0; j < kParts; ++j) q[j] = nearest(load(block + kWidth * j) * gain);
  store_32_i8(out, q, flip);
}

// Writes a row as int8, and returns what it was multiplied by.
template <bool IsWeight>
INLINE float quantize_row(const float* row, Index width, int8_t* out) {
  const float gain = int8_gain<IsWeight>(row, width);
  for (Index i = 0; i < width; i += kBlock) write_block(row + i, gain, out + i, 0);
  return gain;
}

// Does quantize_row for kWidth rows of activations, one block long each, which share their divisions and roots.
// They get 128 added, as tiles.h wants them.
INLINE void quantize_blocks(const float* rows, uint8_t* out, float* scales) {
  const auto add = [](F a, F b) { return a + b; };
  const auto larger = [](F a, F b) { return max(a, b); };
  F each[kWidth];
  UNROLL for (int r = 0; r < kWidth; ++r) {
    each[r] = splat(kSmallestPeak);
    UNROLL for (int j = 0; j < kParts; ++j) each[r] = max(each[r], magnitude(load(rows + r * kBlock + kWidth * j)));
  }
  const F fine = 1024.0f / reduce_each(each, larger);
  UNROLL for (int r = 0; r < kWidth; ++r) each[r] = lane_energies(rows + r * kBlock, splat(fine[r]));
  fold<8>(each, 0, add), fold<4>(each, 8, add), fold<1>(each, 12, add), fold<2>(each, 13, larger);
  const F gain = limited_gain<false>(fine, max(each[0], splat(1.0f)));
  for (int r = 0; r < kWidth; ++r) write_block(rows + r * kBlock, gain[r], out + r * kBlock, 0x80);
  store(scales, 1.0f / gain);
}

// Calls `step(index, row)` with a padded copy of each row of `x`.
template <class Step>
void each_row(Rows<const float> x, Index padded, int threads, Step step) {
  constexpr Index kBatch = 64;
  share((x.rows + kBatch - 1) / kBatch, threads, [&](Tasks& tasks) {
    Buffer<float> row(padded);
    for (Index task; tasks.take(task);)
      for (Index r = task * kBatch; r < least((task + 1) * kBatch, x.rows); ++r) {
        fetch_row(row, x[r], x.width, padded);
        step(r, row);
      }
  });
}

void quantize_weights(Rows<const float> x, const float* gain, Index size, Rows<int8_t> out, float* scale, int threads) {
  each_row(x, out.width, threads, [&](Index r, float* row) {
    for (Index i = 0; i < out.width; i += kWidth) store(row + i, clean(clean(load(row + i)) * load(gain + i)));
    hadamard(row, out.width, size);
    scale[r] = 1.0f / quantize_row<true>(row, out.width, out[r]) / static_cast<float>(size);
  });
}

void rms(Rows<const float> x, float epsilon, float* out, int threads) {
  const Index padded = round_up(x.width, kBlock);
  each_row(x, padded, threads, [&](Index r, float* row) {
    clean_row(row, padded);
    out[r] = row_rms(row, padded, x.width, epsilon);
  });
}
