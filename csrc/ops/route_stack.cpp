// The asking side of a lookup in a sharded stack. ops/route.cpp describes a route's results.
#include <algorithm>
#include <deque>

#include "exchange/sharding.h"
#include "lookup/indexing.h"
#include "ops/plan.h"
#include "ops/register.h"
#include "ops/router.h"

namespace tsg {
namespace {

using Numbers = std::vector<int64_t>;

// The route of one matrix of a stack. Its output is the whole stack's, of which the matrix has some
// columns.
class MatrixRoute {
 public:
  struct Options {
    int64_t num_rows;
    bool may_pool;
    Place place;
  };

  MatrixRoute(Call& call, FaultLog& log, Plan& plan, int64_t matrix, const Tensor& like,
              const StackArguments& arguments, Options options)
      : call_(&call),
        log_(&log),
        options_(options),
        router_(call, log, "the table", like, options.place),
        layout_(fit_layout("the plan", plan.layouts[matrix], options.num_rows, router_.rows.width)),
        checks_(call),
        input_(
            arguments.read(call, layout_->num_inputs, router_.rows.dtype, checks_, log.record())),
        pooled_(layout_->features.size()) {
    if (std::ranges::count(layout_->features, kHasHoles, &StackFeature::padding_id) > 0) {
      input_.has_holes = may_have_holes(call, input_.bags.ids);
    }
    if (options.may_pool && !arguments.weights && arguments.offsets) {
      columns_ = std::make_unique<FeatureColumns>(call, input_, layout_->num_inputs, log.reads());
      // Choosing which features the owners pool needs the features' sizes, and reading those would
      // cost a GPU a wait. So a GPU tries the last call's choice, and reads the sizes with the
      // route's own.
      if (waits_to_read()) {
        last_pooled_ = &plan.last_pooled[matrix];
        last_pooled_->resize(pooled_.size());
      }
      pooled_ = last_pooled_ != nullptr ? *last_pooled_ : best_choice();
    }
    start();
  }

  // Call this after the log has been raised. If it returns true, raise the log once more.
  bool restart_if_misjudged() {
    if (last_pooled_ == nullptr || best_choice() == pooled_) {
      return false;
    }
    *last_pooled_ = pooled_ = best_choice();
    start();
    return true;
  }

  Routed finish() {
    return router_.finish(std::move(*route_), options_.num_rows, options_.may_pool,
                          {input_.batch, layout_->num_columns}, input_.bags.num_ids,
                          {input_.batch});
  }

 private:
  // Returns whether the owners should pool each of the layout's features.
  std::vector<bool> best_choice() const {
    std::vector<bool> pooled;
    for (const StackFeature& feature : layout_->features) {
      pooled.push_back(pools_at_owners((*columns_)[feature.position].size, input_.batch,
                                       feature.rows, options_.place.shards));
    }
    return pooled;
  }

  void start() {
    std::array<StackLayout, 2> split;  // the features that go by row, and by bag
    split.fill({layout_->num_inputs, layout_->num_columns, layout_->width, {}});
    for (size_t i = 0; i < pooled_.size(); ++i) {
      split.at(pooled_[i] ? 1 : 0).features.push_back(layout_->features[i]);
    }
    Matrix out = router_.rows;
    out.rows = input_.batch;
    out.width = out.row_stride = layout_->num_columns;
    RoutedBags by_row = stack_features(*call_, split[0], input_, out, log_->record());
    RoutedBags by_bag = stack_features(*call_, split[1], input_, out, log_->record());
    route_ = std::make_unique<Route>(
        router_.start(std::move(by_row), std::move(by_bag), options_.num_rows));
  }

  Call* call_;
  FaultLog* log_;
  Options options_;
  Router router_;
  SharedLayout layout_;
  Checks checks_;
  StackInput input_;
  std::vector<bool> pooled_;  // for each of the layout's features
  std::vector<bool>* last_pooled_ = nullptr;
  std::unique_ptr<FeatureColumns> columns_;
  std::unique_ptr<Route> route_;
};

// Routes all of a stack's matrices, in one wait for a GPU. Each list has an element for each
// matrix. The results are the matrices' handles, and then their other results end to end.
std::tuple<Tensors, Tensors, Tensors, Tensors, Numbers> route_stack(
    const Tensors& likes, const Numbers& num_rows, const Tensor& handle, const Tensors& ids,
    const OptionalTensor& offsets, const OptionalTensor& weights, const std::vector<bool>& may_pool,
    const Numbers& shards, const Numbers& ranks) {
  Plan& plan = Handles<Plan>::find("plan", handle);
  const size_t count = plan.layouts.size();
  require(count > 0, "plan is not a stack's");
  require_length("likes", likes.size(), count);
  require_length("num_rows", num_rows.size(), count);
  require_length("ids", ids.size(), count);
  require_length("may_pool", may_pool.size(), count);
  require_length("num_shards", shards.size(), count);
  require_length("ranks", ranks.size(), count);
  Call call("the table", likes[0]);
  FaultLog log(call, /*may_defer=*/false);
  std::deque<MatrixRoute> routes;
  for (size_t i = 0; i < count; ++i) {
    routes.emplace_back(call, log, plan, i, likes[i], StackArguments{ids[i], offsets, weights},
                        MatrixRoute::Options{num_rows[i], may_pool[i], {ranks[i], shards[i]}});
  }
  log.raise();
  bool has_restarted = false;
  for (MatrixRoute& route : routes) {
    has_restarted |= route.restart_if_misjudged();
  }
  if (has_restarted) {
    log.raise();
  }
  std::tuple<Tensors, Tensors, Tensors, Tensors, Numbers> all;
  const auto append = [](auto& to, const auto& more) {
    to.insert(to.end(), more.begin(), more.end());
  };
  for (MatrixRoute& route : routes) {
    const auto [held, keys, lengths, answers, sizes] = route.finish();
    std::get<0>(all).push_back(held);
    append(std::get<1>(all), keys);
    append(std::get<2>(all), lengths);
    append(std::get<3>(all), answers);
    append(std::get<4>(all), sizes);
  }
  return all;
}

}  // namespace

TSG_KERNELS(library) {
  implement<route_stack>(library, "_route_stack", "embedding_stack");
}

}  // namespace tsg
