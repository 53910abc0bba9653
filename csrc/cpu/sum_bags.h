// The inner loop of pooling: the sums of some bags, over some columns.
#pragma once

#include "lookup/pool.h"

namespace tsg {

// The largest number of columns whose sums fit in the vector registers.
inline constexpr int64_t kMaxColumns = 128;

inline constexpr int64_t kMaxBlockBags = 256;

struct Block {
  int64_t first_bag;
  int64_t bags;  // 1 to kMaxBlockBags
  int64_t first_column;
  int64_t columns;  // 1 to kMaxColumns
};

// The rows that the caller will write next, one for each bag of a block. They are prefetched while
// the bags are summed, so that their cache misses overlap those of the source rows.
struct NextRows {
  const char* const* starts = nullptr;
  int64_t bytes = 0;

  NextRows from(int64_t bag) const { return {starts + (bytes > 0 ? bag : 0), bytes}; }

  void fetch(int64_t bag) const {
    for (int64_t offset = 0; offset < bytes; offset += 64) {
      __builtin_prefetch(starts[bag] + offset);
    }
  }
};

// Fills `starts` with the address of the block's first column in each bag's target row of `matrix`.
// The result prefetches nothing if there are no targets or the rows are not contiguous.
inline NextRows next_rows(const Matrix& matrix, Indices targets, const Block& block,
                          const char** starts) {
  if (!targets.present() || matrix.column_stride != 1) {
    return {};
  }
  const int64_t stride = matrix.row_stride * matrix.element_bytes;
  const char* first = static_cast<char*>(matrix.data) + block.first_column * matrix.element_bytes;
  targets.typed([&](const auto* rows) {
    for (int64_t i = 0; i < block.bags; ++i) {
      starts[i] = first + rows[block.first_bag + i] * stride;
    }
  });
  return {starts, block.columns * matrix.element_bytes};
}

// Writes the block's sums, scaled, to rows of the sum type that lie `out_stride` elements apart.
void sum_bags(const Pooling& pooling, const Block& block, void* out, int64_t out_stride,
              NextRows next = {});

}  // namespace tsg
