// Python bindings. Every shape and index is checked here, so that no argument can send a kernel out of bounds.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>

#ifdef KVDELTA_HAS_X86
#include <cpuid.h>
#elif defined(KVDELTA_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "api.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "kvdelta needs a little-endian CPU");

namespace nb = nanobind;
using namespace kvdelta;

namespace {

#include "arrays.h"
#include "fast/bindings.h"
#include "scan/bindings.h"

Index padded(Index n, Index step) { return (n + step - 1) / step * step; }

bool fits_hadamard(Index size, Index width) {
  return size == 1 || (size >= kBlock && (size & (size - 1)) == 0 && width % size == 0);
}

// int8 weights in the order that tiles.h reads them.
class PackedWeights {
 public:
  PackedWeights(const Dense<const int8_t, 2>& weights, const Floats& scale)
      : outputs_(weights.shape(0)), inputs_(weights.shape(1)), scale_(scale.data(), scale.data() + scale.size()),
        offset_(padded(outputs_, kBlock)), lines_(padded(outputs_, kBlock) / kPanel * (inputs_ / kBlock) * kPanelBytes / sizeof(Line)) {
    REQUIRE(inputs_ > 0 && inputs_ % kBlock == 0 && outputs_ % kPanel == 0 && count(scale) == outputs_);
    scale_.resize(offset_.size());
    auto* out = reinterpret_cast<int8_t*>(lines_.data());
    for (Index column = 0; column < outputs_; column += kPanel)
      for (Index block = 0; block < inputs_; block += kBlock, out += kPanelBytes)
        for (Index c = 0; c < kPanel; ++c) {
          const int8_t* w = weights.data() + (column + c) * inputs_ + block;
          int sums[2] = {};
          for (Index k = 0; k < kBlock; k += 4) {
            std::memcpy(out + 64 + 16 * k + 4 * c, w + k, 4);
            sums[0] += w[k] + w[k + 1], sums[1] += w[k + 2] + w[k + 3];
          }
          const uint16_t offsets[2] = {uint16_t(-128 * sums[0]), uint16_t(-128 * sums[1])};
          std::memcpy(out + 4 * c, offsets, 4);
          offset_[column + c] = int32_t(uint32_t(offset_[column + c]) - 128 * (sums[0] + sums[1]));
        }
  }

  Weights view() const {
    return {reinterpret_cast<const int8_t*>(lines_.data()), scale_.data(), offset_.data(), inputs_, Index(offset_.size())};
  }

 private:
  struct alignas(64) Line { int8_t bytes[64]; };
  Index outputs_, inputs_;
  std::vector<float> scale_;
  std::vector<int32_t> offset_;
  std::vector<Line> lines_;
};

#include "code_bindings.h"

// The coder's cumulative tables, and their inverses.
struct Tables {
  explicit Tables(const Integers& table)
      : cumulative(table.data(), table.data() + table.size()), ranges(table.size()), symbols((kTables << kSlotBits) + 3) {
    REQUIRE(count(table) == kTables * 256);
    for (int t = 0; t < kTables; ++t) {
      const int32_t* c = &cumulative[t * 256];
      REQUIRE(c[0] == 0 && c[255] == 1 << kSlotBits && std::adjacent_find(c, c + 256, std::greater_equal<>()) == c + 256);
      for (int s = 0; s <= kCells; ++s) {
        std::fill_n(&symbols[(t << kSlotBits) + c[s]], c[s + 1] - c[s], uint8_t(s));
        ranges[t * 256 + s] = c[s] | (c[s + 1] - c[s]) << 16;
      }
      constexpr int kDepth = SearchTables::kDepth, kBucket = 1 << SearchTables::kBucketBits;
      for (int slot = (t << kSlotBits) + kBucket / 2; slot < (t + 1) << kSlotBits; slot += kBucket) {
        const uint32_t s = symbols[slot], slots = c[s + 1] - c[s], usable = s < kCells && slots <= 4096 - kBucket;
        search.guesses[slot / kBucket] = usable * slots << 20 | s << 12 | (c[s] & 0xfff);
      }
      c += SearchTables::kFirst;
      search.lowest[t] = c[0], search.beyond[t] = c[1 << kDepth];
      for (int depth = 0; depth < kDepth; ++depth)
        for (int path = 0; path < 1 << depth; ++path) search.middles[depth][t << depth | path] = c[(2 * path + 1) << (kDepth - 1 - depth)];
    }
  }

  std::vector<int32_t> cumulative, ranges;
  std::vector<uint8_t> symbols;
  SearchTables search{};
};

class LayerModel {
 public:
  LayerModel(Integers channels, Integers rotation, Dense<const int32_t, 2> level_weights, Integers level_bias,
             Floats residual_gain, const PackedWeights* regression, const Tables& tables)
      : channels_(channels), rotation_(rotation), level_weights_(level_weights), level_bias_(level_bias), gain_(residual_gain) {
    const Index blocks = count(rotation);
    view = {blocks, Index(level_weights.shape(1)) - blocks, channels.data(), rotation.data(), level_weights.data(),
            level_bias.data(), residual_gain.data(), regression ? regression->view() : Weights{},
            tables.cumulative.data(), tables.symbols.data(), tables.ranges.data(), &tables.search};
    REQUIRE(blocks > 0 && count(channels) == blocks * kBlock && count(residual_gain) == blocks * kBlock);
    REQUIRE(view.history >= 0 && Index(level_weights.shape(0)) == blocks && count(level_bias) == blocks);
    REQUIRE(!regression || (view.regression.inputs == kBlock && view.regression.outputs == blocks * (blocks - 1) / 2 * kBlock));
    last_channel = *std::max_element(view.channels, view.channels + count(channels));
    last_rotation = *std::max_element(view.rotation, view.rotation + blocks);
    std::vector<int32_t> used(view.channels, view.channels + count(channels));
    std::sort(used.begin(), used.end());
    const auto first = std::lower_bound(used.begin(), used.end(), 0);
    distinct_ = std::adjacent_find(first, used.end()) == used.end() ? used.end() - first : 0;
  }

  bool has_each_once(Index channels) const { return distinct_ == channels && last_channel == channels - 1; }

  Layer view;
  Index last_channel, last_rotation;

 private:
  Integers channels_, rotation_;
  Dense<const int32_t, 2> level_weights_;
  Integers level_bias_;
  Floats gain_;
  Index distinct_;
};

// The arrays of one layer over a run of chunks, cut into a Chunk for each.
class LayerSlice {
 public:
  LayerSlice(const LayerModel& model, std::pair<int, int> element, Strided<uint8_t, 3> keys, Strided<uint8_t, 3> values,
        Floats unit, Strided<const float, 2> mean, Strided<const float, 2> spread, Strided<const float, 2> cos,
        Strided<const float, 2> sin, Strided<const int32_t, 2> history, Strided<float, 2> residual,
        Strided<int32_t, 2> levels, const std::vector<Index>& bounds, bool mean_by_chunk,
        const std::vector<std::pair<int, Index>>& ggml, bool interleaved)
      : layer(model.view) {
    const Format format{element.first, element.second};
    REQUIRE(format.bytes == 1 || format.bytes == 2 || format.bytes == 4);
    const Index tokens = keys.shape(1), width = layer.blocks * kBlock, chunk_count = Index(bounds.size()) - 1;
    REQUIRE(ggml.empty() || ggml.size() == 2);
    GgmlPart kinds[2];
    for (size_t i = 0; i < ggml.size(); ++i) kinds[i] = {GgmlType(ggml[i].first), ggml[i].second};
    const auto elements = [&](const Strided<uint8_t, 3>& a, Index first, GgmlPart kind) {
      const Index channels = ggml.empty() ? 1 : kBlock, bytes = ggml.empty() ? format.bytes : block_bytes(kind.type);
      REQUIRE(Index(a.shape(1)) == tokens && a.size() > 0 && (a.shape(2) == 1 || a.stride(2) == 1) && bytes && a.shape(2) % bytes == 0);
      REQUIRE(fits_hadamard(kind.turn, Index(a.shape(2)) / bytes * channels));
      return Elements{a.data() + first * a.stride(1), Index(a.shape(0)), Index(a.shape(2)) / bytes * channels, a.stride(0), a.stride(1)};
    };
    const auto shaped = [](auto r, Index height, Index length) { return r.rows == height && r.width == length; };
    REQUIRE(chunk_count > 0 && bounds.front() == 0 && bounds.back() == tokens);
    REQUIRE(std::adjacent_find(bounds.begin(), bounds.end(), std::greater_equal<>()) == bounds.end());
    REQUIRE(count(unit) == width && shaped(rows(mean), mean_by_chunk ? chunk_count : tokens, width) && shaped(rows(spread), chunk_count, width));
    const bool keeps_residual = residual.shape(0) > 0;
    REQUIRE(shaped(rows(residual), keeps_residual ? tokens : 0, width) && shaped(rows(levels), layer.blocks, tokens));
    REQUIRE(shaped(rows(history), layer.history, tokens) && shaped(rows(sin), tokens, cos.shape(1)) && Index(cos.shape(0)) == tokens);
    REQUIRE(model.last_rotation < 0 || model.last_rotation + kBlock / 2 <= Index(cos.shape(1)));
    for (Index i = 0; i < chunk_count; ++i) {
      const Index first = bounds[i];
      const Elements k = elements(keys, first, kinds[0]), v = elements(values, first, kinds[1]);
      REQUIRE(model.last_channel < k.heads * k.width + v.heads * v.width);
      REQUIRE(ggml.empty() || model.has_each_once(k.heads * k.width + v.heads * v.width));
      const Rows<const float> means = mean_by_chunk ? Rows<const float>{rows(mean)[i], tokens, width, 0} : from_row(rows(mean), first);
      chunks.push_back({Mode::observe, format, bounds[i + 1] - first, kBlock, k, v, means,
                        from_row(rows(cos), first), from_row(rows(sin), first), rows(spread)[i], unit.data(),
                        from_column(rows(history), first), from_column(rows(levels), first),
                        keeps_residual ? from_row(rows(residual), first) : Rows<float>{},
                        residual.data() == mean.data(), nullptr, 0, false, {kinds[0], kinds[1]}, interleaved});
    }
  }

  void set_stream(size_t i, Mode mode, Index lanes, uint8_t* stream, Index size) {
    REQUIRE(lanes > 0 && lanes <= kMaxLanes && lanes % kBlock == 0);
    Chunk& c = chunks.at(i);
    c.mode = mode, c.lanes = c.ggml[0].type == GgmlType::none ? lanes : kBlock, c.stream = stream, c.size = size;
  }

  const Layer& layer;
  std::vector<Chunk> chunks;
};

// Lists the back ends that this CPU can run, slowest first.
std::vector<std::pair<std::string, const Backend*>> available() {
  std::vector<std::pair<std::string, const Backend*>> found{{"portable", &portable::backend}};
#ifdef KVDELTA_HAS_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("popcnt")) return found;
  found.emplace_back("avx2", &avx2::backend);
  unsigned eax, unused;  // Older compilers have no name for AVX-VNNI, which is bit 4 of this leaf.
  if (__get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax >> 4 & 1) found.emplace_back("avxvnni", &avxvnni::backend);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) return found;
  found.emplace_back("avx512bw", &avx512bw::backend);
  if (__builtin_cpu_supports("avx512vnni")) found.emplace_back("avx512", &avx512::backend);
#elif defined(KVDELTA_HAS_NEON) && defined(__APPLE__)
  found.emplace_back("neon", &neon::backend);
#elif defined(KVDELTA_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.emplace_back("neon", &neon::backend);
#endif
  return found;
}

class Kernels {
 public:
  explicit Kernels(const std::string& wanted) {
    for (const auto& [name, backend] : available())
      if (name == wanted) backend_ = backend;
    REQUIRE(backend_);
  }

  void quantize(Strided<const float, 2> x, Floats gain, Index hadamard, Strided<int8_t, 2> out, Dense<float> scale, int threads) const {
    const Index width = padded(x.shape(1), kBlock);
    REQUIRE(count(gain) == width && Index(out.shape(1)) == width && fits_hadamard(hadamard, width));
    REQUIRE(out.shape(0) == x.shape(0) && scale.size() == x.shape(0));
    const auto from = rows(x);
    const auto to = rows(out);
    nb::gil_scoped_release released;
    backend_->quantize(from, gain.data(), hadamard, to, scale.data(), threads);
  }

  void rms(Strided<const float, 2> x, float epsilon, Dense<float> out, int threads) const {
    REQUIRE(out.size() == x.shape(0));
    const auto from = rows(x);
    nb::gil_scoped_release released;
    backend_->rms(from, epsilon, out.data(), threads);
  }

  void prepare(Strided<const float, 2> x, Floats centre, Floats gain, Index hadamard, std::optional<float> epsilon,
               Dense<int8_t, 2> whole, Dense<float> scale, int threads) const {
    const Index height = count(scale), width = count(gain);
    const Preparation p{rows(x), {whole.data(), height, width, width}, scale.data(), centre.data(), gain.data(), hadamard,
                        epsilon.has_value(), epsilon.value_or(0)};
    REQUIRE(width % kBlock == 0 && p.x.width <= width && count(centre) == width && fits_hadamard(hadamard, width));
    REQUIRE(count(whole) == height * width && (height == p.x.rows || height == 2 * p.x.rows));
    nb::gil_scoped_release released;
    backend_->prepare(p, threads);
  }

  void multiply(Strided<const int8_t, 2> whole, Floats scale, const PackedWeights& weights, Floats bias, bool gated, bool accumulate,
                Strided<float, 2> out, int threads) const {
    const Product p{rows(whole), scale.data(), rows(out), weights.view(), bias.data(), gated, accumulate};
    REQUIRE(p.whole.width == p.weights.inputs && count(scale) == p.whole.rows && p.out.rows == p.whole.rows && threads > 0);
    REQUIRE(count(bias) == p.weights.outputs && padded(p.out.width * (gated ? 2 : 1), kBlock) == p.weights.outputs);
    nb::gil_scoped_release released;
    backend_->multiply(p, threads);
  }

  void attend(Strided<const float, 2> queries, Strided<const float, 2> cos, Strided<const float, 2> sin, Dense<const float, 3> keys,
              Dense<const float, 3> values, Dense<const float, 2> key_centre, Dense<const float, 2> key_gain,
              Dense<const float, 2> query_gain, Index hadamard, Index sinks, Index window, Strided<float, 2> out, int threads) const {
    const Index heads = keys.shape(0), length = keys.shape(1), dim = keys.shape(2), gains = heads * padded(dim, kBlock);
    const Attention a{rows(queries), rows(cos), rows(sin), keys.data(), values.data(), key_centre.data(), key_gain.data(),
                      query_gain.data(), rows(out), heads, length, dim, hadamard, std::min(sinks, length), std::min(window, length)};
    REQUIRE(keys.size() > 0 && values.size() == keys.size() && dim % 2 == 0 && length < INT32_MAX / 2 && sinks >= 0 && window > 0);
    REQUIRE(a.queries.rows <= length && a.queries.width > 0 && a.queries.width % (heads * dim) == 0);
    REQUIRE(a.out.rows == a.queries.rows && a.out.width == a.queries.width && fits_hadamard(hadamard, padded(dim, kBlock)));
    REQUIRE(a.cos.rows == a.queries.rows && a.sin.rows == a.cos.rows && a.cos.width == dim / 2 && a.sin.width == dim / 2);
    REQUIRE(count(key_centre) == gains && count(key_gain) == gains && count(query_gain) == gains);
    nb::gil_scoped_release released;
    backend_->attend(a, threads);
  }

  void attend_codes(const CodedRows& coded, Dense<const float, 3> queries, Dense<float, 3> top, Dense<float, 3> total, Dense<float, 4> sums,
                    int threads) const {
    const CodeAttention a = coded.job(queries, top, total, sums);
    nb::gil_scoped_release released;
    backend_->attend_codes(a, threads);
  }

  std::vector<nb::bytes> encode(LayerSlice& layer_slice, Index lanes, int threads) const {
    std::vector<std::unique_ptr<uint8_t[]>> buffers;
    for (const Chunk& c : layer_slice.chunks) {
      // An element takes at most three rANS words, or one and its escaped bits. Then come the escape count, the states,
      // and 32 bytes that Writer may overwrite.
      const Index size = c.tokens * layer_slice.layer.blocks * kBlock * 6 + 4 + 4 * kMaxLanes + 32;
      buffers.emplace_back(new uint8_t[size]);
      layer_slice.set_stream(buffers.size() - 1, Mode::encode, lanes, buffers.back().get(), size);
    }
    run(layer_slice, threads);
    std::vector<nb::bytes> streams;
    for (const Chunk& c : layer_slice.chunks) streams.emplace_back(c.stream, c.size);
    return streams;
  }

  // A chunk with no stream has its elements in place already. Returns whether every stream ended as it should.
  bool decode(LayerSlice& layer_slice, const std::vector<std::optional<std::pair<Index, Dense<const uint8_t>>>>& streams, int threads) const {
    REQUIRE(streams.size() == layer_slice.chunks.size());
    for (size_t i = 0; i < streams.size(); ++i)
      if (const auto& s = streams[i]) layer_slice.set_stream(i, Mode::decode, s->first, const_cast<uint8_t*>(s->second.data()), count(s->second));
    run(layer_slice, threads);
    return std::all_of(layer_slice.chunks.begin(), layer_slice.chunks.end(), [](const Chunk& c) { return c.intact; });
  }

  void checksum(const std::vector<Strided<const uint8_t, 3>>& parts, Index bytes, Index stop, const std::vector<Index>& bounds,
                Dense<uint32_t, 3> sums, int threads) const {
    REQUIRE((bytes == 1 || bytes == 2 || bytes == 4) && sums.shape(0) + 1 == bounds.size() && sums.shape(1) == parts.size() && sums.shape(2) == 2);
    std::vector<Summand> summands;
    for (const auto& a : parts) {
      REQUIRE(a.size() == 0 || a.shape(2) == 1 || a.stride(2) == 1);
      const Elements elements{const_cast<uint8_t*>(a.data()), Index(a.shape(0)), Index(a.shape(2)) / bytes, a.stride(0), a.stride(1)};
      summands.push_back({elements, bytes, Index(a.shape(1)), stop - Index(a.shape(1))});
    }
    nb::gil_scoped_release released;
    backend_->checksum(summands.data(), summands.size(), bounds.data(), sums.shape(0), sums.data(), threads);
  }

  std::vector<nb::bytes> pack(const FastTables& tables, const std::vector<Untyped<nb::ro>>& arrays, const std::vector<int>& exponents,
                              int threads) const {
    std::vector<Part> parts = parts_of(arrays, exponents);
    return packed(parts, [&] { backend_->pack(tables, parts.data(), parts.size(), threads); });
  }

  bool unpack(const FastTables& tables, const std::vector<nb::object>& streams, const std::vector<Untyped<>>& arrays,
              const std::vector<int>& exponents, int threads) const {
    std::vector<Part> parts = parts_of(arrays, exponents);
    REQUIRE(streams.size() == parts.size());
    LentStreams lent;
    for (size_t i = 0; i < parts.size(); ++i) lent.lend(streams[i], parts[i]);
    nb::gil_scoped_release released;
    return backend_->unpack(tables, parts.data(), parts.size(), threads);
  }

  std::vector<nb::bytes> pack_layers(const FastTables& tables, const std::vector<Untyped<nb::ro>>& arrays, const std::vector<int>& exponents,
                                     Index stop, const std::vector<Index>& bounds, Dense<uint32_t, 3> sums, int threads) const {
    PackedLayers runs(arrays, exponents, stop, bounds, sums);
    const auto filled = packed(runs.layers, [&] { backend_->pack_layers(tables, runs.layers.data(), runs.layers.size(), threads); });
    std::vector<nb::bytes> streams(runs.total, nb::bytes(""));
    for (size_t i = 0; i < filled.size(); ++i) streams[runs.places[i]] = filled[i];
    return streams;
  }

  bool unpack_layers(const FastTables& tables, const std::vector<nb::object>& streams, const std::vector<Untyped<>>& arrays,
                     const std::vector<int>& exponents, Index stop, const std::vector<Index>& bounds, Dense<uint32_t, 3> sums, int threads) const {
    PackedLayers runs(arrays, exponents, stop, bounds, sums);
    REQUIRE(streams.size() == runs.total);
    LentStreams lent;
    for (size_t i = 0; i < runs.layers.size(); ++i) lent.lend(streams[runs.places[i]], runs.layers[i]);
    nb::gil_scoped_release released;
    return backend_->unpack_layers(tables, runs.layers.data(), runs.layers.size(), threads);
  }

  auto scan(const ScanTables& tables, Dense<const float, 3> gains, Integers sizes, Dense<const int32_t, 2> matches, Floats steps,
            Strided<float, 2> coefficients, Strided<float, 2> means, const std::vector<nb::object>& streams,
            const std::vector<std::pair<Index, Index>>& lengths, const std::vector<Index>& counts) const {
    return run_scan(*backend_, tables, gains, sizes, matches, steps, coefficients, means, streams, lengths, counts);
  }

  void emit(LayerSlice& layer_slice, int threads) const {
    for (Chunk& chunk : layer_slice.chunks) chunk.mode = Mode::emit;
    run(layer_slice, threads);
  }

 private:
  void run(LayerSlice& layer_slice, int threads) const {
    nb::gil_scoped_release released;
    backend_->code(layer_slice.layer, layer_slice.chunks.data(), layer_slice.chunks.size(), threads);
  }

  const Backend* backend_ = nullptr;
};

}  // namespace

NB_MODULE(_native, m) {
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // Back ends are cached until the interpreter exits.
  m.def("limit_threads", limit_threads);
  m.def("on_threads", [](nb::callable work, int threads) {
    nb::gil_scoped_release released;
    const auto call = [](void* function, int) {
      nb::gil_scoped_acquire acquired;
      try {
        (*static_cast<nb::callable*>(function))();
      } catch (nb::python_error& error) {  // A Python exception cannot cross threads, so `work` must catch its own.
        error.discard_as_unraisable("a thread of kvdelta");
      }
    };
    on_threads(threads, call, &work);
  });
  m.def("available", [] {
    std::vector<std::string> names;
    for (const auto& [name, backend] : available()) names.push_back(name);
    return names;
  });
  nb::class_<PackedWeights>(m, "PackedWeights").def(nb::init<const Dense<const int8_t, 2>&, const Floats&>());
  nb::class_<Tables>(m, "Tables").def(nb::init<const Integers&>());
  nb::class_<FastTables>(m, "FastTables").def("__init__", fill_fast_tables);
  nb::class_<ScanTables>(m, "ScanTables").def("__init__", fill_scan_tables);
  nb::class_<LayerModel>(m, "LayerModel")
      .def(nb::init<Integers, Integers, Dense<const int32_t, 2>, Integers, Floats, const PackedWeights*, const Tables&>(),
           "channels"_a, "rotation"_a, "level_weights"_a, "level_bias"_a, "residual_gain"_a,
           "regression"_a.none(), "tables"_a, nb::keep_alive<1, 7>(), nb::keep_alive<1, 8>());
  // A slice borrows its arguments: they must outlive it, and none may be a converted copy.
  nb::class_<LayerSlice>(m, "LayerSlice").def(
      nb::init<const LayerModel&, std::pair<int, int>, Strided<uint8_t, 3>, Strided<uint8_t, 3>, Floats, Strided<const float, 2>,
               Strided<const float, 2>, Strided<const float, 2>, Strided<const float, 2>, Strided<const int32_t, 2>,
               Strided<float, 2>, Strided<int32_t, 2>, const std::vector<Index>&, bool, const std::vector<std::pair<int, Index>>&, bool>(),
      "model"_a, "element"_a, "keys"_a.noconvert(), "values"_a.noconvert(), "unit"_a.noconvert(), "mean"_a.noconvert(),
      "spread"_a.noconvert(), "cos"_a.noconvert(), "sin"_a.noconvert(), "history"_a.noconvert(), "residual"_a.noconvert(),
      "levels"_a.noconvert(), "bounds"_a, "mean_by_chunk"_a, "ggml"_a, "interleaved"_a);
  nb::class_<OwnedCodeModel>(m, "CodeModel").def(
      nb::init<Index, const std::vector<Index>&, const std::vector<Index>&, Index, Index, Floats, const PackedWeights&, Floats, Integers, Floats>(),
      nb::keep_alive<1, 8>());
  nb::class_<CodedRows>(m, "CodedRows")
      .def(nb::init<const OwnedCodeModel&, const std::vector<nb::object>&, const std::vector<Index>&>(), nb::keep_alive<1, 2>());
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<const std::string&>())
      .def("quantize", &Kernels::quantize)
      .def("rms", &Kernels::rms)
      .def("prepare", &Kernels::prepare, "x"_a, "centre"_a, "gain"_a, "hadamard"_a, "epsilon"_a.none(), "whole"_a.noconvert(),
           "scale"_a.noconvert(), "threads"_a)
      .def("multiply", &Kernels::multiply, "whole"_a, "scale"_a, "weights"_a, "bias"_a, "gated"_a, "accumulate"_a,
           "out"_a.noconvert(), "threads"_a)
      .def("attend", &Kernels::attend)
      .def("attend_codes", &Kernels::attend_codes, "coded"_a, "queries"_a, "top"_a.noconvert(), "total"_a.noconvert(), "sums"_a.noconvert(),
           "threads"_a)
      .def("encode", &Kernels::encode)
      .def("decode", &Kernels::decode)
      .def("checksum", &Kernels::checksum)
      .def("pack", &Kernels::pack)
      .def("unpack", &Kernels::unpack)
      .def("pack_layers", &Kernels::pack_layers)
      .def("unpack_layers", &Kernels::unpack_layers)
      .def("scan", &Kernels::scan, "tables"_a, "gains"_a, "sizes"_a, "matches"_a, "steps"_a, "coefficients"_a.noconvert(), "means"_a.noconvert(),
           "streams"_a, "lengths"_a, "counts"_a)
      .def("emit", &Kernels::emit);
}
