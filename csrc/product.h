// A linear map in int8, fused with the steps before and after it.

inline float prepare_activations(const Product& p, Index r, float* row, uint8_t* out) {
  const Index width = p.weights.inputs;
  fetch_row(row, p.x[r], p.x.width, width);
  if (p.normalise) {
    clean_row(row, width);
    const float inverse = 1.0f / row_rms(row, width, p.x.width, p.epsilon);
    for (Index i = 0; i < width; i += 8) store(row + i, load(row + i) * inverse);
  }
  for (Index i = 0; i < width; i += 8) store(row + i, clean((load(row + i) - load(p.centre + i)) * load(p.gain + i)));
  hadamard(row, width, p.hadamard);
  return quantize_row<false>(row, width, out, kTileBytes);
}

INLINE F silu(F x) {
  x = clean(x);
  return x / (1.0f + power_of_two(clamp(x * -0x1.715476p0f, splat(-40.0f), splat(40.0f))));
}

INLINE void write_output(const Product& p, float* row, Index column, F y) {
  if (column + 8 <= p.out.width) return store(row + column, p.accumulate ? load(row + column) + y : y);
  for (Index i = column; i < p.out.width; ++i) row[i] = p.accumulate ? row[i] + y[i - column] : y[i - column];
}

NOINLINE void tile_product(const uint8_t* a, const int8_t* w, Index blocks, Tile& sum) {
  block_product(a, w, [&](int r, int h, I part) { sum[r][h] = part; });
  for (Index b = 1; b < blocks; ++b)
    block_product(a + b * kTileBytes, w + b * kPanelBytes, [&](int r, int h, I part) { sum[r][h] += part; });
}

void product(const Product& p, int threads) {
  const Index blocks = p.weights.inputs / kBlock;
  // A task's activations stay in L2 while each panel of weights passes through L1. Threads get equal shares.
  const Index wanted = round_up((p.x.rows + 131) / 132, threads);
  const Index batch = round_up(most((p.x.rows + wanted - 1) / most(wanted, 1), 1), kTile);
  share((p.x.rows + batch - 1) / batch, threads, [&](Tasks& tasks) {
    Buffer<float> row(p.weights.inputs), scale(batch);
    Buffer<uint8_t> activations(batch * p.weights.inputs);
    activations.clear();
    for (Index task; tasks.take(task);) {
      const Index first = task * batch, count = least(batch, p.x.rows - first);
      for (Index r = 0; r < count; ++r)
        scale[r] = prepare_activations(p, first + r, row, activations + r / kTile * blocks * kTileBytes + r % kTile * kBlock);
      for (Index column = 0; column < p.weights.outputs; column += kPanel) {
        const int8_t* panel = p.weights.packed + column / kPanel * blocks * kPanelBytes;
        const Index target = p.gated ? column / 2 : column;
        for (Index top = 0; top < count; top += kTile) {
          const Index rows = least(kTile, count - top);
          for (Index r = 0; r < rows; ++r) __builtin_prefetch(p.out[first + top + r] + target, 1);
          Tile sum;
          tile_product(activations + top * p.weights.inputs, panel, blocks, sum);
          for (Index r = 0; r < rows; ++r) {
            F y[2];
            UNROLL for (int h = 0; h < 2; ++h)
              y[h] = to_float(sum[r][h]) * scale[top + r] * load(p.weights.scale + column + 8 * h) + load(p.bias + column + 8 * h);
            float* out = p.out[first + top + r];
            if (p.gated) {
              write_output(p, out, target, silu(y[0]) * y[1]);
            } else {
              write_output(p, out, target, y[0]), write_output(p, out, target + 8, y[1]);
            }
          }
        }
      }
    }
  });
}
