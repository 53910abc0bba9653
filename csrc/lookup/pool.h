// Pool: add up the rows of each bag, and hand each sum to a sink. cpu/ and cuda/ implement it.
//
// A lookup pools a table. A gradient pools the output's gradient over the transposed bags that
// group_by_id returns. Like every kernel, these trust their input: see device/checks.h.
#pragma once

#include "core/bags.h"
#include "device/context.h"

namespace tsg {

// A sparse product whose scratch memory is already allocated, so that it cannot fail half way.
struct Pooling {
  Matrix source;
  Bags bags;
  Indices targets;                     // distinct rows: bag b goes to row targets[b]; absent: to b
  const int64_t* live_bags = nullptr;  // the true number of bags, if only the device knows it
  int64_t chunk_size = 0;              // see Chunk
  std::shared_ptr<void> partial_sums;

  bool may_have_long_bags() const {
    return source.width > 0 && (bags.offsets.present() ? bags.num_ids : bags.bag_size) > chunk_size;
  }
};

// Estimates the work of pooling one row, for dividing work among threads. A row costs a cache miss,
// however narrow it is.
inline int64_t row_work(int64_t width) {
  return 4 + smaller<int64_t>(width, 1 << 16) / 4;
}

inline int64_t pooling_work(const Bags& bags, const Matrix& source) {
  return (bags.num_ids + bags.num_bags) * row_work(source.width);
}

// Sets `chunk_size`, and sums every chunk but the first of each long bag into `partial_sums`. Call
// it before handing the pooling to a sink.
void prepare_pooling(const Context& context, Pooling& pooling);

// The sink that writes each sum to its row of `out`. `out` has contiguous rows, of the source's
// type or its sum type.
void write_rows(const Context& context, const Pooling& pooling, const Matrix& out);

// Writes the weighted sums of bags that are given by `bag_of_entry`, without the scale of their
// mode. `out` is contiguous.
void pool_unordered(const Context& context, const Matrix& source, const Bags& bags,
                    const Matrix& out);

}  // namespace tsg
