// Views of memory that a kernel reads or writes. They own nothing.
#pragma once

#include "core/numbers.h"

namespace tsg {

// A contiguous int32 or int64 vector. A default-constructed Indices is absent, which differs from
// being empty.
struct Indices {
  void* data = nullptr;
  int64_t size = -1;
  bool is_int64 = false;

  Indices() = default;
  TSG_HOST_DEVICE Indices(int32_t* values, int64_t count) : data(values), size(count) {}
  TSG_HOST_DEVICE Indices(int64_t* values, int64_t count)
      : data(values), size(count), is_int64(true) {}

  TSG_HOST_DEVICE bool present() const { return size >= 0; }

  TSG_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  Indices part(int64_t begin, int64_t end) const {
    return is_int64 ? Indices(static_cast<int64_t*>(data) + begin, end - begin)
                    : Indices(static_cast<int32_t*>(data) + begin, end - begin);
  }

  // An absent vector stands for 0, 1, 2, ...
  TSG_HOST_DEVICE int64_t or_position(int64_t i) const { return present() ? (*this)[i] : i; }

  TSG_HOST_DEVICE void set(int64_t i, int64_t value) const {
    if (is_int64) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }

  // Calls `body(pointer)` with a pointer of the real element type, for loops too tight to test the
  // type at each element.
  template <class Body>
  decltype(auto) typed(const Body& body) const {
    return is_int64 ? body(static_cast<const int64_t*>(data))
                    : body(static_cast<const int32_t*>(data));
  }
};

// A tensor as rows: every dimension after the first is flattened into the width.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kOther;
  int64_t element_bytes = 0;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t row_stride = 0;  // in elements
  int64_t column_stride = 1;

  template <class T>
  TSG_HOST_DEVICE T* row(int64_t i) const {
    return static_cast<T*>(data) + i * row_stride;
  }

  template <class T>
  TSG_HOST_DEVICE T& at(int64_t i, int64_t column) const {
    return row<T>(i)[column * column_stride];
  }
};

// Binary search: returns the first i in [0, count) for which `reached(i)` holds, or count if there
// is none. `reached` must also hold for every later i.
template <class Predicate>
TSG_HOST_DEVICE int64_t first_reaching(int64_t count, const Predicate& reached) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    if (reached(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Some evenly spaced entries of a vector, such as one feature's keys in a stack's input.
struct KeyColumn {
  Indices keys;
  int64_t first = 0;
  int64_t size = 0;
  int64_t step = 1;

  static KeyColumn all_of(Indices keys) { return {keys, 0, keys.size, 1}; }
  TSG_HOST_DEVICE int64_t position(int64_t j) const { return first + j * step; }
  TSG_HOST_DEVICE int64_t operator[](int64_t j) const { return keys[position(j)]; }
};

}  // namespace tsg
