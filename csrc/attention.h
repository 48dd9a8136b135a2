// Causal attention with int8 queries, keys and values, and 15-bit probabilities.

constexpr float kMasked = -0x1p127f;
constexpr Index kKeysPerSum = 512;  // 512 * 32767 * 127 fits 32 bits.

inline float quantize_head(const float* row, Index width, int16_t* out) {
  const float gain = 127.0f / row_peak(row, width);
  for (Index i = 0; i < width; i += kWidth) store_u16(out + i, nearest(load(row + i) * gain) & 0xffff);
  return 1.0f / gain;
}

// Keys and values in the order that wide_product reads them.
struct PackedContext {
  explicit PackedContext(const Attention& a)
      : width(round_up(a.head_dim, kBlock)), length(round_up(a.length, kPanel)),
        keys(a.kv_heads * length * width), values(a.kv_heads * length * width),
        key_scale(a.kv_heads * length), value_scale(a.kv_heads * length) {}

  // Packs the kPanel positions from `start`. Positions past the end hold zeros.
  void pack(const Attention& a, Index head, Index start, float* row, int16_t* q) {
    int16_t *key_panel = keys + (head * length + start) * width, *head_values = values + head * length * width;
    const float *centre = a.key_centre + head * width, *gain = a.key_gain + head * width;
    for (Index at = start; at < start + kPanel; ++at) {
      const Index count = at < a.length ? a.head_dim : 0, from = count ? (head * a.length + at) * a.head_dim : 0;
      fetch_row(row, a.keys + from, count, width);
      for (Index i = 0; i < width; i += kWidth) store(row + i, clean((clean(load(row + i)) - load(centre + i)) * load(gain + i)));
      hadamard(row, width, a.hadamard);
      key_scale[head * length + at] = quantize_head(row, width, q);
      for (Index i = 0; i < width; i += 2) std::memcpy(key_panel + i * kPanel + 2 * (at - start), q + i, 4);

      fetch_row(row, a.values + from, count, width);
      clean_row(row, width);
      value_scale[head * length + at] = quantize_head(row, width, q);
      for (Index panel = 0; panel < width; panel += kPanel) {
        int16_t* to = head_values + panel * length + at / 2 * 2 * kPanel + at % 2;
        for (Index i = 0; i < kPanel; ++i) to[2 * i] = q[panel + i];
      }
    }
  }

  Index width, length;
  Buffer<int16_t> keys, values;
  Buffer<float> key_scale, value_scale;
};

// Attends for kTile queries at a time. A query is a (token, head) pair, and those of a tile share their keys.
class QueryTile {
 public:
  QueryTile(const Attention& a, const PackedContext& context)
      : a_(a), context_(context), group_(a.queries.width / a.head_dim / a.kv_heads), stride_(context.length + 48),
        row_(context.width), queries_(kTile * context.width), weights_(kTile * stride_), scores_(kTile * stride_) {}

  void run(Index head, Index first) {
    head_ = head;
    for (int r = 0; r < kTile; ++r) {  // A short tile repeats its last query.
      const Index query = least(first + r, a_.queries.rows * group_ - 1);
      token_[r] = query / group_;
      column_[r] = (head * group_ + query % group_) * a_.head_dim;
      prepare_query(r);
    }
    const Index end = round_up(position(kTile - 1) + 1, kPanel);
    const Index begin = most(position(0) - a_.window + 1, 0) / kPanel * kPanel;
    ranges_[0] = {0, least(round_up(a_.sinks, kPanel), begin)};
    ranges_[1] = {begin, end};
    score();
    for (int r = 0; r < kTile; ++r) soften(r);
    mix();
  }

 private:
  struct Range { Index begin, end; };

  Index position(int r) const { return a_.length - a_.queries.rows + token_[r]; }

  void prepare_query(int r) {
    const Index half = a_.head_dim / 2, width = context_.width;
    const float *cos = a_.cos[token_[r]], *sin = a_.sin[token_[r]], *gain = a_.query_gain + head_ * width;
    float* row = row_;
    fetch_row(row, a_.queries[token_[r]] + column_[r], a_.head_dim, width);
    clean_row(row, width);
    for (Index i = 0; i < half; ++i) {
      const float x = row[i], y = row[i + half];
      row[i] = x * cos[i] - y * sin[i];
      row[i + half] = y * cos[i] + x * sin[i];
    }
    for (Index i = 0; i < width; i += kWidth) store(row + i, clean(load(row + i) * load(gain + i)));
    hadamard(row, width, a_.hadamard);
    query_scale_[r] = quantize_head(row, width, queries_ + r * width);
  }

  NOINLINE void score() {
    const Index width = context_.width, base = head_ * context_.length;
    for (int r = 0; r < kTile; ++r) top_[r] = splat(kMasked);
    for (const Range range : ranges_)
      for (Index at = range.begin; at < range.end; at += kPanel) {
        PanelSums sum;
        wide_product(queries_, width, context_.keys + (base + at) * width, width / 2, sum);
        const bool all_visible = at + kPanel - 1 <= position(0) && at > position(kTile - 1) - a_.window;
        UNROLL for (int r = 0; r < kTile; ++r)
          UNROLL for (int h = 0; h < kHalf; ++h) {
            F s = to_float(sum[r][h]) * load(context_.key_scale + base + at + kWidth * h) * query_scale_[r];
            if (!all_visible) s = (F)select(visible(r, at + kWidth * h), (I)s, (I)splat(kMasked));
            top_[r] = max(top_[r], s);
            store(scores_ + r * stride_ + at + kWidth * h, s);
          }
      }
  }

  I visible(int r, Index at) const {
    const I key = kLane + int32_t(at);
    return (key <= int32_t(position(r))) & ((key > int32_t(position(r) - a_.window)) | (key < int32_t(a_.sinks)));
  }

  // Softmax, with each value's scale folded into its probability.
  NOINLINE void soften(int r) {
    float* scores = scores_ + r * stride_;
    const float* value_scale = context_.value_scale + head_ * context_.length;
    const F top = max_across(top_[r]);
    F heaviest = {};
    int64_t total = 0;
    for (const Range range : ranges_)
      for (Index start = range.begin; start < range.end; start += 2048) {
        I sum = {};
        for (Index at = start; at < least(start + 2048, range.end); at += kWidth) {
          const F below = max(load(scores + at) - top, splat(-40.0f));
          const F p = (F)((I)power_of_two(below) & (below > -40.0f));
          sum += nearest(p * 0x1p22f);
          const F weight = p * load(value_scale + at);
          heaviest = max(heaviest, weight);
          store(scores + at, weight);
        }
        total += wide_sum(sum);
      }
    const F gain = 32767.0f / max_across(heaviest);
    int16_t* weights = weights_ + r * stride_;
    for (const Range range : ranges_)
      for (Index at = range.begin; at < range.end; at += kWidth) store_u16(weights + at, nearest(load(scores + at) * gain));
    output_scale_[r] = 0x1p22f / (gain[0] * static_cast<float>(total));
  }

  NOINLINE void mix() {
    for (Index panel = 0; panel < a_.head_dim; panel += kPanel) {
      const int16_t* values = context_.values + (head_ * context_.width + panel) * context_.length;
      double total[kTile][kPanel] = {};
      for (const Range range : ranges_)
        for (Index at = range.begin; at < range.end; at += kKeysPerSum) {
          PanelSums sum;
          wide_product(weights_ + at, stride_, values + at * kPanel, least(kKeysPerSum, range.end - at) / 2, sum);
          int32_t flat[kTile][kPanel];
          std::memcpy(flat, sum, sizeof flat);
          for (int r = 0; r < kTile; ++r)
            for (int i = 0; i < kPanel; ++i) total[r][i] += flat[r][i];
        }
      const Index count = least(kPanel, a_.head_dim - panel);
      for (int r = 0; r < kTile; ++r) {
        float* out = a_.out[token_[r]] + column_[r] + panel;
        for (Index i = 0; i < count; ++i) out[i] = static_cast<float>(total[r][i]) * output_scale_[r];
      }
    }
  }

  const Attention& a_;
  const PackedContext& context_;
  const Index group_, stride_;
  Buffer<float> row_;
  Buffer<int16_t> queries_, weights_;
  Buffer<float> scores_;
  Index head_, token_[kTile], column_[kTile];
  Range ranges_[2];
  float query_scale_[kTile], output_scale_[kTile];
  F top_[kTile];
};

void attend(const Attention& a, int threads) {
  constexpr Index kKeysPerTask = 16 * kPanel, kQueriesPerTask = 96;
  PackedContext context(a);
  const Index key_tasks = (context.length + kKeysPerTask - 1) / kKeysPerTask;
  share(a.kv_heads * key_tasks, threads, [&](Tasks& tasks) {
    Buffer<float> row(context.width);
    Buffer<int16_t> q(context.width);
    for (Index task; tasks.take(task);) {
      const Index start = task % key_tasks * kKeysPerTask;
      for (Index at = start; at < least(start + kKeysPerTask, context.length); at += kPanel)
        context.pack(a, task / key_tasks, at, row, q);
    }
  });
  const Index queries = a.queries.rows * (a.queries.width / a.head_dim / a.kv_heads);
  const Index query_tasks = (queries + kQueriesPerTask - 1) / kQueriesPerTask;
  share(a.kv_heads * query_tasks, threads, [&](Tasks& tasks) {
    QueryTile tile(a, context);
    for (Index task; tasks.take(task);) {  // Late queries see the most keys, so they go first.
      const Index start = (query_tasks - 1 - task % query_tasks) * kQueriesPerTask;
      for (Index at = start; at < least(start + kQueriesPerTask, queries); at += kTile) tile.run(task / query_tasks, at);
    }
  });
}
