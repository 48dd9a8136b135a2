// The scan: it predicts each token's coefficients from earlier tokens, and passes the rounded differences through a
// reader or a writer (numbers.h). kvdelta/kernels/reference/scan.py specifies it, and explains the constants.

class Scanner {
 public:
  explicit Scanner(const Scan& job)
      : job_(job), width_(job.rows.width), sections_((width_ + kSection - 1) / kSection), zero_(width_), recent_(width_), sizes_(width_),
        totals_(sections_), usual_(kClasses * sections_) {
    zero_.clear(), recent_.clear();
    for (Index section = 0; section < sections_; ++section) {
      int32_t sum = 0;
      for (Index i = section * kSection; i < least((section + 1) * kSection, width_); ++i)
        sum += job.sizes[i], sizes_[i] = float(job.sizes[i]) * 0x1p-10f * kMemory;
      totals_[section] = float(sum) * 0x1p-10f * kMemory;
      for (int kind = 0; kind < kClasses; ++kind) usual_[kind * sections_ + section] = float(sum) * 0x1p-10f;
    }
  }

  // Codes the next `count` tokens, and returns what the stream's `finish` does. The stream is copied so that its states
  // can stay in registers.
  template <class Stream>
  NOINLINE bool code(const Stream& given, Index count) {
    Stream stream = given;
    for (const Index stop = token_ + count; token_ < stop; ++token_) code_token(stream);
    return stream.finish();
  }

 private:
  static constexpr Index kSection = 64;
  static constexpr float kIdRate = 0.3125f, kRecentRate = 0.0625f, kDecay = 1 - 0x1p-8f, kFloor = 0x1p-10f, kMemory = 16, kLargest = 32767;

  const float* row_or_zero(Index token) const { return token < 0 ? zero_ : job_.rows[token]; }

  template <class Stream>
  INLINE void code_token(Stream& stream) {
    const Index width = width_;
    const Index following = least(token_ + 1, job_.rows.rows - 1);
    const Match match = job_.matches[token_], next = job_.matches[following];
    float *const row = job_.rows[token_], *const mean = job_.means[match.rank], *const recent = recent_, *const sizes = sizes_;
    const float *const previous = row_or_zero(token_ - 1), *const matched = row_or_zero(match.token), *const before = row_or_zero(match.token - 1);
    const float* const old_mean = match.kind ? mean : zero_;
    const float* const starts_from = match.kind ? mean : row;  // An id's first token becomes its mean.
    const float* const ahead[] = {row_or_zero(next.token), row_or_zero(next.token - 1), job_.means[next.rank], job_.rows[following]};
    const float* gains = job_.gains + match.kind * (width / kBlock) * kSources;
    float *usual = usual_ + match.kind * sections_, *totals = totals_;
    const float step = job_.steps[token_], inverse = 1.0f / step;
    const float seen = seen_[match.kind] = seen_[match.kind] < kMemory ? seen_[match.kind] + 1 : kMemory;
    float observed = 0, expected = 0;
    for (Index start = 0; start < width; start += kSection, ++usual, ++totals) {
      const Index stop = least(start + kSection, width);
      const float guess = *usual / step + 0.0625f, gain = guess * (observed + 8.0f) / ((expected + 8.0f) * *totals);
      I sum = {};
      for (Index block = start; block < stop; block += kBlock, gains += kSources) {
        UNROLL for (const float* source : ahead) __builtin_prefetch(source + block), __builtin_prefetch(source + block + 16);
        const auto predict = [&](Index at) {
          return load(previous + at) * gains[0] + load(matched + at) * gains[1] + load(before + at) * gains[2] + load(old_mean + at) * gains[3] +
                 load(recent + at) * gains[4];
        };
        I levels[kParts], numbers[kParts];
        F predicted[kParts];
        UNROLL for (int i = 0; i < kParts; ++i) {
          const Index at = block + kWidth * i;
          levels[i] = clamp(((I)(load(sizes + at) * gain) >> 21) - 4 * (127 - 8), I{}, splat(kScanTables + 4 * kMostShift - 1));
          if (!Stream::kWrites) continue;
          predicted[i] = predict(at);
          numbers[i] = nearest(clamp((clean(load(row + at)) - predicted[i]) * inverse, splat(-kLargest), splat(kLargest)));
        }
        stream.transfer(levels, numbers);
        UNROLL for (int i = 0; i < kParts; ++i) {
          const Index at = block + kWidth * i;
          const I size = max(numbers[i], -numbers[i]);
          const F restored = clean((Stream::kWrites ? predicted[i] : predict(at)) + to_float(numbers[i]) * step);
          sum += size;
          store(row + at, restored);
          const F id = load(starts_from + at), lately = load(recent + at);
          store(mean + at, clean(id + (restored - id) * kIdRate));
          store(recent + at, clean(lately + (restored - lately) * kRecentRate));
          store(sizes + at, load(sizes + at) * kDecay + (to_float(size) + kFloor));
        }
      }
      const float total = float(sum_across(sum)[0]);
      *totals = *totals * kDecay + (total + float(stop - start) * kFloor);
      *usual += (total * step + kFloor - *usual) / seen;
      observed = observed * 0.5f + total, expected = expected * 0.5f + guess;
    }
  }

  const Scan& job_;
  const Index width_, sections_;
  Buffer<float> zero_, recent_, sizes_, totals_, usual_;
  float seen_[kClasses] = {1, 1, 1, 1, 1, 1};
  Index token_ = 0;
};

bool scan(const Scan& job) {
  constexpr Index kLongPart = 64;  // A part of fewer tokens has half the lanes.
  Scanner scanner(job);
  ScanPart* part = job.parts;
  for (; part < job.parts + job.read; ++part) {
    const bool ended = part->rows >= kLongPart ? scanner.code(NumberReader<kParts>(job.tables, *part), part->used)
                                               : scanner.code(NumberReader<kHalf>(job.tables, *part), part->used);
    if (!ended && part->used == part->rows) return false;
  }
  Index longest = 0;
  for (Index i = 0; i < job.written; ++i) longest = most(longest, part[i].rows);
  Buffer<I> notes(longest * job.rows.width / kWidth);
  for (; part < job.parts + job.read + job.written; ++part)
    part->rows >= kLongPart ? scanner.code(NumberWriter<kParts>(job.tables, *part, notes), part->rows)
                            : scanner.code(NumberWriter<kHalf>(job.tables, *part, notes), part->rows);
  return true;
}
