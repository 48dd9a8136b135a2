// Converts Python's arguments to those of the `fast` kernels, and their results back, for module.cpp.

// `frequencies` has a row for each table: by shape, and then by parity.
void fill_fast_tables(FastTables* tables, const Dense<const int32_t, 2>& frequencies) {
  constexpr int kSlots = 1 << kFastSlotBits, kEscape = 2 * kSteps - 1;
  REQUIRE(frequencies.shape(0) == 2 * kShapes && frequencies.shape(1) == 2 * kSteps);
  new (tables) FastTables{};
  for (int table = 0; table < 2 * kShapes; ++table) {
    const int32_t* row = frequencies.data() + table * 2 * kSteps;
    REQUIRE(std::all_of(row, row + 2 * kSteps, [](int32_t slots) { return slots >= 0 && slots < kSlots; }));
    REQUIRE(std::accumulate(row, row + 2 * kSteps, 0) == kSlots && row[kSteps - 1] == 0 && row[kEscape] == 1);
    int32_t* by_symbol = tables->by_symbol[table / 2] + table % 2 * 2 * kSteps;
    int32_t* by_slot = tables->by_slot[table / 2] + table % 2 * kSlots;
    for (int symbol = kEscape, start = kSlots; symbol >= 0; --symbol) {
      const int32_t slots = row[symbol], mark = symbol == kEscape ? INT32_MIN : 0;
      start -= slots;
      tables->starts[table / 8][symbol % 16][symbol / 16 * 8 + table % 8] = start << 6 | symbol;
      by_symbol[symbol] = slots ? mark | slots << 16 | start : by_symbol[kEscape];
      for (int i = 0; i < slots; ++i) by_slot[start + i] = i << 16 | symbol << kFastSlotBits | slots;
    }
  }
}

// The rows from `first` to `last` of an array [heads, rows, dim], of any type as wide as its elements.
template <class Array>
Part part_of(const Array& a, int exponent, Index first, Index last) {
  constexpr Index kMaxElements = 1 << 24, kMaxSide = 1 << 22;  // kvdelta/kernels/fast.py gives the reasons.
  const int bytes = a.itemsize();
  const Index heads = a.shape(0), height = last - first, width = a.shape(2);
  REQUIRE((exponent == 8 && (bytes == 2 || bytes == 4)) || (exponent == 5 && (bytes == 1 || bytes == 2)) || (exponent == 4 && bytes == 1));
  REQUIRE(count(a) > 0 && 0 <= first && first < last && last <= Index(a.shape(1)) && (width == 1 || a.stride(2) == 1));
  REQUIRE(heads * height * width <= kMaxElements && height <= kMaxSide && width <= kMaxSide);
  auto* data = static_cast<uint8_t*>(const_cast<void*>(a.data())) + first * a.stride(1) * bytes;
  return {{data, heads, width, a.stride(0) * bytes, a.stride(1) * bytes}, height, {bytes, exponent}, nullptr, 0};
}

// The elements of each array have `exponents[i]` bits of exponent.
template <class Array>
std::vector<Part> parts_of(const std::vector<Array>& arrays, const std::vector<int>& exponents) {
  REQUIRE(exponents.size() == arrays.size());
  std::vector<Part> parts;
  for (const Array& a : arrays) parts.push_back(part_of(a, exponents[parts.size()], 0, a.shape(1)));
  return parts;
}

// The runs of layers that have any rows, and the index of each in the order [run, layer].
struct PackedLayers {
  // `arrays` are each layer's keys and values, which end at position `stop`.
  template <class Array>
  PackedLayers(const std::vector<Array>& arrays, const std::vector<int>& exponents, Index stop, const std::vector<Index>& bounds,
               Dense<uint32_t, 3>& sums) {
    REQUIRE(arrays.size() % 2 == 0 && exponents.size() == arrays.size());
    REQUIRE(sums.shape(0) + 1 == bounds.size() && sums.shape(1) == arrays.size() && sums.shape(2) == 2);
    for (size_t run = 0; run + 1 < bounds.size(); ++run)
      for (size_t i = 0; i < arrays.size(); i += 2, ++total) {
        const Index origin = stop - Index(arrays[i].shape(1)), first = std::max<Index>(bounds[run] - origin, 0), last = bounds[run + 1] - origin;
        if (last <= first) continue;
        const auto part = [&](size_t at) { return part_of(arrays[at], exponents[at], first, last); };
        layers.push_back({{part(i), part(i + 1)}, origin + first, sums.data() + 4 * total, nullptr, 0});
        places.push_back(total);
      }
  }

  std::vector<PackedLayer> layers;
  std::vector<size_t> places;
  size_t total = 0;
};

// Streams are written straight into bytes objects of their raw size, which are then cut to what they hold.
template <class Item, class Pack>
std::vector<nb::bytes> packed(std::vector<Item>& items, Pack pack) {
  std::vector<nb::bytes> streams;
  for (Item& item : items) {
    PyObject* stream = PyBytes_FromStringAndSize(nullptr, item.raw_size());
    if (!stream) throw nb::python_error();
    streams.push_back(nb::steal<nb::bytes>(stream));
    item.stream = reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(stream));
  }
  {
    nb::gil_scoped_release released;
    pack();
  }
  for (size_t i = 0; i < items.size(); ++i) {
    PyObject* stream = streams[i].release().ptr();
    if (_PyBytes_Resize(&stream, items[i].size)) throw nb::python_error();
    streams[i] = nb::steal<nb::bytes>(stream);
  }
  return streams;
}

// Points items at Python's bytes and memoryviews, and holds those buffers for as long as this object lives.
class LentStreams {
 public:
  template <class Item>
  void lend(nb::handle stream, Item& item) {
    Py_buffer view;
    if (PyObject_GetBuffer(stream.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
    views_.push_back(view);
    item.stream = static_cast<uint8_t*>(view.buf), item.size = view.len;
  }

  ~LentStreams() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

 private:
  std::vector<Py_buffer> views_;
};
