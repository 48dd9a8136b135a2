// The arguments of attention over fixed-width codes, checked and kept for module.cpp.

class OwnedCodeModel {
 public:
  OwnedCodeModel(Index channels, const std::vector<Index>& keys, const std::vector<Index>& values, Index heads, Index value_dim,
                 Floats frequencies, const PackedWeights& weights, Floats centre, Integers places, Floats unit)
      : frequencies_(frequencies), centre_(centre), unit_(unit), places_(places) {
    const Index pairs = count(frequencies), outputs = heads * 2 * pairs;
    for (Index t = 0; t <= kCodeSpan; ++t)
      for (Index i = 0; i < 2 * pairs; ++i) {
        const double angle = double(t) * frequencies.data()[i % pairs];
        turns_.push_back(float(i < pairs ? std::cos(angle) : std::sin(angle)));
      }
    view = {planes(keys), planes(values), channels, heads, value_dim, pairs, weights.view(), frequencies.data(), turns_.data(),
            centre.data(), unit.data(), places.data()};
    REQUIRE(heads > 0 && pairs > 0 && pairs % kPanel == 0 && value_dim > 0 && heads * value_dim <= channels);
    REQUIRE(view.weights.outputs == outputs && view.weights.inputs == std::max(padded(keys[0], kBlock), kBlock));
    REQUIRE(count(centre) == outputs && count(unit) == outputs && count(places) == outputs);
    REQUIRE(std::all_of(view.places, view.places + outputs, [&](int32_t place) { return 0 <= place && place < channels; }));
  }

  CodeModel view;

 private:
  static Planes planes(const std::vector<Index>& counts) {
    REQUIRE(counts.size() == kPlanes && std::is_sorted(counts.rbegin(), counts.rend()) && counts.back() >= 0);
    REQUIRE(std::all_of(counts.begin(), counts.end(), [](Index n) { return n % 8 == 0 && n < 1 << 20; }));
    Planes result;
    std::copy(counts.begin(), counts.end(), result.counts);
    return result;
  }

  Floats frequencies_, centre_, unit_;
  Integers places_;
  std::vector<float> turns_;
};

class CodedRows {
 public:
  CodedRows(const OwnedCodeModel& model, const std::vector<nb::object>& streams, const std::vector<Index>& bounds)
      : model_(model.view), bounds_(bounds) {
    REQUIRE(bounds.size() == streams.size() + 1 && bounds.front() >= 0 && bounds.back() < INT32_MAX);
    for (size_t i = 0; i < streams.size(); ++i) {
      struct { uint8_t* stream; Index size; } lent;
      lent_.lend(streams[i], lent);
      REQUIRE(bounds[i] < bounds[i + 1] && bounds[i + 1] <= bounds.back());
      REQUIRE(lent.size == model_.channels + (bounds[i + 1] - bounds[i]) * model_.row_bytes());
      streams_.push_back(lent.stream);
    }
  }

  CodeAttention job(Dense<const float, 3> queries, Dense<float, 3> top, Dense<float, 3> total, Dense<float, 4> sums) const {
    const Index runs = top.shape(0), per_head = queries.shape(1), components = std::max(padded(model_.values.counts[0], kBlock), kBlock);
    REQUIRE(Index(queries.shape(0)) == model_.heads && Index(queries.shape(2)) == 2 * model_.pairs);
    REQUIRE(count(top) == runs * model_.heads * per_head && count(total) == count(top) && count(sums) == count(top) * (components + model_.value_dim));
    return {model_, streams_.data(), bounds_.data(), Index(streams_.size()), runs, per_head, queries.data(), top.data(), total.data(), sums.data()};
  }

 private:
  const CodeModel& model_;
  std::vector<Index> bounds_;
  std::vector<const uint8_t*> streams_;
  LentStreams lent_;
};
