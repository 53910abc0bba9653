// What the _route ops share. ops/route.cpp describes their results.
#pragma once

#include "core/limits.h"
#include "exchange/route.h"
#include "ops/call.h"
#include "ops/handles.h"

namespace tsg {

using Routed = std::tuple<Tensor, Tensors, Tensors, Tensors, std::vector<int64_t>>;

// The other ranks' rows, and this rank's, which are the last `own`.
inline Tensors shares_of(Tensor whole, int64_t own) {
  const int64_t others = whole.size(0) - own;
  return {torch::stable::narrow(whole, 0, 0, others), torch::stable::narrow(whole, 0, others, own)};
}

// What a route's handle holds.
struct HeldRoute {
  Route route;
  Tensor empty;  // of the table's type and device, and the width of an answer
  Shape output;
  int64_t inputs;  // ids, in all features
  char byte = 0;   // what the handle points to

  Call call() const { return {"the table", empty}; }

  Matrix read(Call& call, Name name, const Tensor& tensor, const Shape& shape) const {
    const Tensor values = call.contiguous(name, tensor);
    require_type(name, tensor, empty.scalar_type());
    require_shape(name, tensor, shape);
    return new_rows(values);
  }

  Shape answers() const { return {route.num_queries(), empty.size(1)}; }
};

// The state and steps that the three _route ops share.
class Router {
 public:
  Router(Call& call, FaultLog& log, Name name, const Tensor& like, Place place)
      : call_(&call), log_(&log), place_(place), type_(like.scalar_type()) {
    call.require_usable(name, like);
    require_dims(name, like, 2);
    require_float(name, like);
    require_shards(place.shards);
    require_count("rank", place.rank, place.shards - 1);
    rows = new_rows(empty_ = call.empty({0, like.size(1)}, type_));
    rows.row_stride = larger<int64_t>(rows.width, 1);
  }

  // Starts a Route, whose sizes are known once the log has been raised. A GPU has repaired any bad
  // input, and goes on. A CPU must raise first.
  Route start(RoutedBags by_row, RoutedBags by_bag, int64_t num_rows) const {
    if (!waits_to_read()) {
      log_->raise();
    }
    return {*call_, std::move(by_row), std::move(by_bag), num_rows,
            place_, rows.dtype,        log_->reads()};
  }

  // `parts` has the rows of each result, which together are those of `output`.
  Routed finish(Route started, int64_t num_rows, bool with_lengths, const Shape& output,
                int64_t inputs, const std::vector<int64_t>& parts) const {
    const Call& call = *call_;
    const auto held =
        std::make_shared<HeldRoute>(HeldRoute{std::move(started), empty_, output, inputs});
    Route& route = held->route;
    route.take_sizes(call);
    const bool are_small = divide_up(num_rows, place_.shards) <= INT32_MAX;
    const Tensor keys =
        call.empty({route.num_keys()}, are_small ? ScalarType::Int : ScalarType::Long);
    const int64_t own_queries = route.queries().back();
    const Tensor lengths = with_lengths ? call.empty({route.num_queries()}, ScalarType::Int) : keys;
    route.write_queries(call, new_indices(keys), with_lengths ? new_indices(lengths) : Indices());
    std::vector<int64_t> sizes;
    for (std::vector<int64_t> counts : {route.queries(), route.keys()}) {
      counts.pop_back();
      counts.insert(counts.begin() + place_.rank, 0);
      sizes.insert(sizes.end(), counts.begin(), counts.end());
    }
    sizes.insert(sizes.end(), parts.begin(), parts.end());
    const Tensor whole = call.empty(held->answers(), type_);
    Tensors answers = shares_of(whole, own_queries);
    answers.push_back(whole);
    return {Handles<HeldRoute>::give(held), shares_of(keys, route.keys().back()),
            with_lengths ? shares_of(lengths, own_queries) : Tensors(), answers, sizes};
  }

  Matrix rows;  // an empty matrix of the table's width and type

 private:
  Call* call_;
  FaultLog* log_;
  Place place_;
  ScalarType type_;
  Tensor empty_;
};

}  // namespace tsg
