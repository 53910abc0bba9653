// The asking side of a sharded lookup. torch_sparsegrad/distributed does the exchange.
//
// Each _route op checks all its input, so that once the op has passed on every rank, the lookup
// cannot fail on any. The op returns a handle, the queries' keys and lengths, a buffer for their
// answers, and sizes. Keys, lengths and answers each come as two tensors, the other ranks' share
// and this rank's, and the answers also as a whole. The sizes are the number of queries for each
// other rank, the number of keys for each, and the rows of each result. `like` has the table's
// width, type and device.
#include <algorithm>
#include <deque>

#include "core/limits.h"
#include "exchange/sharding.h"
#include "lookup/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/csr_arguments.h"
#include "ops/plan.h"
#include "ops/register.h"

namespace tsg {
namespace {

using Numbers = std::vector<int64_t>;
using Routed = std::tuple<Tensor, Tensors, Tensors, Tensors, Numbers>;

// The other ranks' rows, and this rank's, which are the last `own`.
Tensors shares_of(Tensor whole, int64_t own) {
  const int64_t others = whole.size(0) - own;
  return {torch::stable::narrow(whole, 0, 0, others), torch::stable::narrow(whole, 0, others, own)};
}

struct Held {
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
    const auto held = std::make_shared<Held>(Held{std::move(started), empty_, output, inputs});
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
    return {Handles<Held>::give(held), shares_of(keys, route.keys().back()),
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

// The tables are numbered end to end, each from a multiple of `shards`. The output has every
// feature's bags, end to end.
Routed route_features(const Tensor& like, const std::vector<int64_t>& table_rows,
                      const std::vector<OptionalTensor>& arrays,
                      const std::vector<int64_t>& layouts, bool may_pool, int64_t shards,
                      int64_t rank) {
  Call call("the table", like);
  FaultLog log(call, /*may_defer=*/false);
  const Router router(call, log, "the table", like, {rank, shards});
  const ListedBags listed(arrays, layouts, table_rows.size());
  std::vector<int64_t> first_ids{0};
  for (const int64_t rows : table_rows) {
    require_count("the number of rows", rows, kMaxRows);
    first_ids.push_back(first_ids.back() + divide_up(rows, shards) * shards);
    require_count("the number of rows of all tables", first_ids.back(), kMaxRows);
  }
  Checks checks(call);
  std::vector<const Bags*> checked;
  std::vector<int64_t> parts;
  int64_t total = 0;
  for (int64_t i = 0; i < listed.size(); ++i) {
    const int64_t rows = table_rows[listed.table(i)];
    const Bags& bags = listed[i].read(call, checks, rows, router.rows.dtype);
    checked.push_back(&bags);
    parts.push_back(bags.num_bags);
    total += bags.num_ids;
  }
  require_count("the number of ids of all features", total, kMaxIds);
  waits_to_read() ? checks.start(log.record()) : checks.run();
  std::array<std::vector<PlacedBags>, 2> features;  // those that go by row, and by bag
  int64_t num_bags = 0;
  int64_t num_ids = 0;
  for (int64_t i = 0; i < listed.size(); ++i) {
    const int64_t t = listed.table(i);
    const Bags& bags = *checked[i];
    const bool by_bag = may_pool && bags.weights == nullptr &&
                        pools_at_owners(bags.num_ids, bags.num_bags, table_rows[t], shards);
    features.at(by_bag ? 1 : 0)
        .push_back({bags, first_ids[t], first_ids[t] + table_rows[t], num_bags, num_ids});
    num_bags += bags.num_bags;
    num_ids += bags.num_ids;
  }
  require_count("the number of bags of all features", num_bags, kMaxIds);
  const auto joined = [&](std::vector<PlacedBags>& some) {
    std::ranges::stable_sort(some, {}, &PlacedBags::first_id);
    return join_features(call, some, router.rows);
  };
  Route route = router.start(joined(features[0]), joined(features[1]), first_ids.back());
  log.raise();
  return router.finish(std::move(route), first_ids.back(), may_pool, {num_bags, router.rows.width},
                       num_ids, parts);
}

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

// Routes CSR input, with each replica as one shard. The entries stay in their order.
Routed route_csr(const Tensor& like, const Tensor& pointers, const Tensor& samples,
                 const Tensor& tokens, const Tensor& gains, int64_t minibatches, int64_t input_size,
                 int64_t table_rows, int64_t cores, int64_t replicas, int64_t rank) {
  const Topology topology(replicas, cores, minibatches);
  Call call("embedding_table", like);
  FaultLog log(call, /*may_defer=*/false);
  const Router router(call, log, "embedding_table", like, {rank, replicas});
  const CsrEntries entries = CsrTensors{pointers, samples, tokens, gains}.decode(
      call, topology, input_size, table_rows, router.rows.dtype);
  interleave_shards(call, entries.bags.ids, table_rows, replicas);
  RoutedBags bags{{router.rows, entries.bags}, {}, {entries.ids, entries.samples, entries.gains}};
  bags.term.grad.rows = input_size;
  Route route = router.start(std::move(bags), {}, table_rows * replicas);
  log.raise();
  return router.finish(std::move(route), table_rows * replicas, /*with_lengths=*/false,
                       {input_size, router.rows.width}, entries.bags.num_ids, {input_size});
}

// The routes are one lookup's, and together write all of its output.
Tensor pool_answers(const Tensors& routes, const Tensors& answers) {
  require(!routes.empty(), "routes is empty");
  require_length("answers", answers.size(), routes.size());
  const Held& first = Handles<Held>::find("route", routes[0]);
  Call call = first.call();
  Tensor out = call.empty(first.output, first.empty.scalar_type());
  for (size_t i = 0; i < routes.size(); ++i) {
    const Held& held = Handles<Held>::find("route", routes[i]);
    held.route.pool(call, held.read(call, "answers", answers[i], held.answers()),
                    held.read(call, "the output", out, held.output));
  }
  return out;
}

// Returns each query's gradient, as the other ranks' share and this rank's, and a flag for whether
// the gradients may overflow.
std::tuple<Tensors, Tensor> sum_queries(const Tensor& route, const Tensor& grad, double scale) {
  const Held& held = Handles<Held>::find("route", route);
  Call call = held.call();
  const Matrix source = held.read(call, "grad", grad, held.output);
  const Tensor sums = call.empty(held.answers(), sum_type(grad.scalar_type()));
  const Tensor may_overflow = call.empty({1}, ScalarType::Long);
  held.route.sum(call, source, scale, new_rows(sums));
  held.route.find_overflow(call, new_rows(sums),
                           static_cast<int64_t*>(may_overflow.mutable_data_ptr()));
  return {shares_of(sums, held.route.queries().back()), may_overflow};
}

// Returns a copy of `keys` with kAbsentId for each key that no `used` bag reads. The route must
// come from route_features, whose output has a row for each bag.
Tensors drop_unused_keys(const Tensor& route, const Tensors& keys, const Tensor& used) {
  const Held& held = Handles<Held>::find("route", route);
  Call call = held.call();
  require(held.output[1] == held.empty.size(1), "route is a stack's, which uses all its features");
  require_length("keys", keys.size(), 2);
  const Indices others = call.indices({"keys", 0}, keys[0]);
  const Indices own = call.indices({"keys", 1}, keys[1]);
  require_shape({"keys", 1}, keys[1], {held.route.keys().back()});
  require_shape({"keys", 0}, keys[0], {held.route.num_keys() - own.size});
  const Tensor flags = call.contiguous("used", used);
  require_type("used", used, ScalarType::Bool);
  require_shape("used", used, {held.output[0]});
  const Tensor result = call.empty({held.route.num_keys()}, keys[0].scalar_type());
  const Indices all = new_indices(result);
  copy_indices(call, others, all.part(0, others.size));
  copy_indices(call, own, all.part(others.size, all.size));
  held.route.drop_unused(call, static_cast<const bool*>(flags.const_data_ptr()), all);
  return shares_of(result, own.size);
}

// Returns the gradient of each id's weight, which is 0 for the features of a stack's other
// matrices.
Tensor routed_weights_grad(const Tensor& route, const Tensor& grad, const Tensor& answers) {
  const Held& held = Handles<Held>::find("route", route);
  Call call = held.call();
  const Matrix source = held.read(call, "grad", grad, held.output);
  const Matrix rows = held.read(call, "answers", answers, held.answers());
  Tensor out = call.empty({held.inputs}, sum_type(grad.scalar_type()));
  zero_bytes(call, out.mutable_data_ptr(), held.inputs * sum_bytes(source.dtype));
  held.route.weight_gradient(call, source, rows, out.mutable_data_ptr());
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<route_features>(library, "_route_features", "a sharded lookup");
  implement<route_stack>(library, "_route_stack", "embedding_stack");
  implement<route_csr>(library, "_route_csr", "sparse_dense_matmul_with_csr_input");
  implement<pool_answers>(library, "_pool_answers");
  implement<sum_queries>(library, "_sum_queries");
  implement<drop_unused_keys>(library, "_drop_unused_keys");
  implement<routed_weights_grad>(library, "_routed_weights_grad");
}

}  // namespace tsg
