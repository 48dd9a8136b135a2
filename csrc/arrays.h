// The array types that module.cpp accepts from Python, and the helpers that check their shapes.

template <class T, int N>
using Strided = nb::ndarray<T, nb::ndim<N>, nb::device::cpu>;
template <class T, int N = 1>
using Dense = nb::ndarray<T, nb::ndim<N>, nb::c_contig, nb::device::cpu>;
template <class... Access>
using Untyped = nb::ndarray<Access..., nb::ndim<3>, nb::device::cpu>;
using Floats = Dense<const float>;
using Integers = Dense<const int32_t>;

#define REQUIRE(condition) \
  if (!(condition)) throw std::invalid_argument("kernel arguments must satisfy " #condition)

template <class Array>
Index count(const Array& a) { return static_cast<Index>(a.size()); }

template <class T>
Rows<T> rows(const Strided<T, 2>& a) {
  REQUIRE(a.size() == 0 || a.shape(1) == 1 || a.stride(1) == 1);
  return {a.data(), Index(a.shape(0)), Index(a.shape(1)), Index(a.stride(0))};
}

template <class T>
Rows<T> from_row(Rows<T> r, Index first) { return {r.width ? r[first] : r.data, r.rows - first, r.width, r.stride}; }

template <class T>
Rows<T> from_column(Rows<T> r, Index first) { return {r.rows ? r.data + first : r.data, r.rows, r.width - first, r.stride}; }
