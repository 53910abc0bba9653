// Software prefetching of table rows. A training step is bound by cache misses.
#pragma once

#include "core/views.h"

namespace tsg {

inline constexpr int64_t kCacheLine = 64;

// Prefetches a row of more than kMaxBytes / 2 and at most kMaxBytes bytes. It works inwards from
// both ends, so that the compiled code needs no loop or branch.
template <int64_t kMaxBytes>
void prefetch_row(const void* row, int64_t bytes) {
  const auto* first = static_cast<const char*>(row);
  __builtin_prefetch(first);
  if constexpr (kMaxBytes > 8) {
#pragma GCC unroll 16
    for (int64_t offset = 0; offset < kMaxBytes / 2; offset += kCacheLine) {
      if constexpr (kMaxBytes > kCacheLine) {
        __builtin_prefetch(first + offset + kCacheLine);
      }
      __builtin_prefetch(first + bytes - 1 - offset);
    }
  }
}

// Prefetches a range of a matrix's columns, one row at a time.
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  RowPrefetcher(const Matrix& matrix, int64_t first_column, int64_t columns)
      : base_(static_cast<const char*>(matrix.data) +
              first_column * matrix.column_stride * matrix.element_bytes),
        stride_(matrix.row_stride * matrix.element_bytes),
        bytes_(matrix.column_stride == 1 ? columns * matrix.element_bytes : 1) {
    // A row that need not start on a line may spill into one more.
    const auto misalignment = reinterpret_cast<uintptr_t>(base_) | static_cast<uintptr_t>(stride_);
    spills_ = misalignment % kCacheLine != 0;
  }

  void fetch_first_line(int64_t row) const {
    __builtin_prefetch(base_ + row * stride_);
    asm volatile("");  // or g++ drops a function that only prefetches, as having no effect
  }

  bool has_more_lines() const { return bytes_ > kCacheLine || spills_; }

  // kMaxBytes bounds the row's size, so that the loop unrolls.
  template <int64_t kMaxBytes>
  void fetch(int64_t row) const {
    const char* start = base_ + row * stride_;
#pragma GCC unroll 16
    for (int64_t offset = 0; offset < kMaxBytes; offset += kCacheLine) {
      if (offset < bytes_) {
        __builtin_prefetch(start + offset);
      }
    }
    if (spills_) {
      __builtin_prefetch(start + bytes_ - 1);
    }
  }

 private:
  const char* base_ = nullptr;
  int64_t stride_ = 0;
  int64_t bytes_ = 0;
  bool spills_ = false;
};

// Returns how many rows ahead to prefetch so that about `lines` cache lines are in flight.
inline int64_t prefetch_distance(int64_t row_bytes, int64_t lines) {
  return larger<int64_t>(2, lines / divide_up(row_bytes, kCacheLine));
}

}  // namespace tsg
