// The inner loop of pooling: the sums of some bags, over some columns.
#pragma once

#include "kernels/pool.h"

namespace tsg {

// The columns whose sums fit in the vector registers.
inline constexpr int64_t kMaxColumns = 128;

inline constexpr int64_t kMaxBlockBags = 256;

struct Block {
  int64_t first_bag;
  int64_t bags;  // 1 to kMaxBlockBags
  int64_t first_column;
  int64_t columns;  // 1 to kMaxColumns
};

// Writes the block's sums, scaled, to rows of the sum type that lie `out_stride` elements apart.
void sum_bags(const Pooling& pooling, const Block& block, void* out, int64_t out_stride);

}  // namespace tsg
