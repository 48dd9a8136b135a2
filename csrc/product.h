// Matrix products in int8. `prepare` quantises the activations and `multiply` applies the weights, each fused with the
// elementwise work beside it.

inline void write_remainder(const float* row, Index width, float gain, int8_t* out) {
  for (Index i = 0; i < width; i += kBlock) {
    I left[kParts];
    UNROLL for (int j = 0; j < kParts; ++j) {
      const F exact = load(row + i + kWidth * j) * gain;
      left[j] = nearest((exact - to_float(nearest(exact))) * 64.0f);
    }
    store_32_i8(out + i, left, 0);
  }
}

void prepare(const Preparation& p, int threads) {
  const Index width = p.whole.width;
  each_row(p.x, width, threads, [&](Index r, float* row) {
    if (p.normalise) {
      clean_row(row, width);
      const float inverse = 1.0f / row_rms(row, width, p.x.width, p.epsilon);
      for (Index i = 0; i < width; i += kWidth) store(row + i, load(row + i) * inverse);
    }
    for (Index i = 0; i < width; i += kWidth) store(row + i, clean((load(row + i) - load(p.centre + i)) * load(p.gain + i)));
    hadamard(row, width, p.hadamard);
    const float gain = quantize_row<false>(row, width, p.whole[r]);
    p.scale[r] = 1.0f / gain;
    if (p.whole.rows == p.x.rows) return;
    write_remainder(row, width, gain, p.whole[p.x.rows + r]);
    p.scale[p.x.rows + r] = p.scale[r] * 0x1p-6f;
  });
}

// Computes silu(gate) * up. In the two vectors, gates and ups alternate eight at a time.
INLINE F gate(F first, F second) {
#define GATE(lane) lane / 8 * 16 + lane % 8
#define GATED(lane) GATE(lane) + 8
  const F x = clean(__builtin_shufflevector(first, second, EACH_LANE(GATE)));
  const F silu = x / (1.0f + power_of_two(clamp(x * -0x1.715476p0f, splat(-40.0f), splat(40.0f))));
  return silu * __builtin_shufflevector(first, second, EACH_LANE(GATED));
}

INLINE void write_output(const Product& p, float* row, Index column, F y) {
  if (column + kWidth <= p.out.width) return store(row + column, p.accumulate ? load(row + column) + y : y);
  for (Index i = column; i < p.out.width; ++i) row[i] = p.accumulate ? row[i] + y[i - column] : y[i - column];
}

NOINLINE void sum_tile(const uint8_t* a, const Weights& weights, Index column, Tile& sum) {
  tile_product(a, weights, column, weights.inputs / kBlock, [&](int r, int h, I part) { sum[r][h] = part; });
}

// Multiplies `rows` rows from `first` on, whose activations are in `tiles`, by the kColumns outputs from `column`.
inline void multiply_columns(const Product& product, const uint8_t* tiles, Index first, Index rows, Index column) {
  const Product p = product;  // Stores to the output cannot change a copy, so its fields stay in registers.
  const Index target = p.gated ? column / 2 : column;
  const bool plain = !p.gated && column + kColumns <= p.out.width;
  const F scale[] = {load(p.weights.scale + column), load(p.weights.scale + column + kWidth)};
  const F bias[] = {load(p.bias + column), load(p.bias + column + kWidth)};
  for (Index top = 0; top < rows; top += kTile) {
    const Index count = least(kTile, rows - top);
    for (Index r = 0; r < count; ++r) __builtin_prefetch(p.out[first + top + r] + target, 1), __builtin_prefetch(p.out[first + top + r] + target + kColumns - 1, 1);
    Tile sum;
    sum_tile(tiles + top * p.weights.inputs, p.weights, column, sum);
    const auto result = [&](Index r, int h) { return to_float(sum[r][h]) * p.scale[first + top + r] * scale[h] + bias[h]; };
    for (Index r = 0; r < count; ++r) {
      float* const out = p.out[first + top + r];
      const F left = result(r, 0), right = result(r, 1);
      if (plain && !p.accumulate) store(out + column, left), store(out + column + kWidth, right);
      else if (p.gated) write_output(p, out, target, gate(left, right));
      else write_output(p, out, target, left), write_output(p, out, target + kWidth, right);
    }
  }
}

void multiply(const Product& p, int threads) {
  using Bytes = uint8_t __attribute__((vector_size(kBlock)));
  const Index width = p.weights.inputs, rows = p.whole.rows;
  // A task's activations stay in L2 while the weights pass through L1. Threads get equal shares: of the rows, or of
  // the columns if the rows are few.
  const Index wanted = round_up((rows + 131) / 132, threads), slices = rows > kTile ? 1 : threads;
  const Index batch = round_up(most((rows + wanted - 1) / most(wanted, 1), 1), kTile);
  const Index slice = round_up((p.weights.outputs + slices - 1) / slices, kColumns);
  share((rows + batch - 1) / batch * slices, threads, [&](Tasks& tasks) {
    Buffer<uint8_t> tiles(batch * width);
    tiles.clear();
    for (Index task; tasks.take(task);) {
      const Index first = task / slices * batch, count = least(batch, rows - first), left = task % slices * slice;
      for (Index r = 0; r < count; ++r)
        for (Index i = 0; i < width; i += kBlock)
          store(tiles + (r - r % kTile) * width + i * kTile + r % kTile * kBlock, load_as<Bytes>(p.whole[first + r] + i) ^ 0x80);
      for (Index column = left; column < least(left + slice, p.weights.outputs); column += kColumns) multiply_columns(p, tiles, first, count, column);
    }
  });
}
