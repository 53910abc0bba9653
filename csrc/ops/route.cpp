// The asking side of a sharded lookup. torch_sparsegrad/distributed does the exchange.
//
// Each _route op checks all its input, so that once the op has passed on every rank, the lookup
// cannot fail on any. The op returns a handle, the queries' keys and lengths, a buffer for their
// answers, and sizes. Keys, lengths and answers each come as two tensors, the other ranks' share
// and this rank's, and the answers also as a whole. The sizes are the number of queries for each
// other rank, the number of keys for each, and the rows of each result. `like` has the table's
// width, type and device.
#include <algorithm>

#include "core/limits.h"
#include "exchange/sharding.h"
#include "lookup/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/csr_arguments.h"
#include "ops/plan.h"
#include "ops/register.h"

namespace tsg {
namespace {

using Routed = std::tuple<Tensor, Tensors, Tensors, Tensors, std::vector<int64_t>>;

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
  Router(Name name, const Tensor& like, Place place)
      : call(name, like), place_(place), type_(like.scalar_type()) {
    require_dims(name, like, 2);
    require_float(name, like);
    require_shards(place.shards);
    require_count("rank", place.rank, place.shards - 1);
    rows = new_rows(empty_ = call.empty({0, like.size(1)}, type_));
    rows.row_stride = larger<int64_t>(rows.width, 1);
  }

  // Builds the Route, and raises any fault in `log`. A GPU reads the fault count in the route's one
  // wait. If `starts` is given, the same wait reads where that input's features start, into the
  // route's `other_words` from position 1 on.
  Route route(RoutedBags by_row, RoutedBags by_bag, int64_t num_rows,
              const StackInput* starts = nullptr, int64_t features = 0) {
    if (!waits_to_read()) {
      log.raise();
      return {call, std::move(by_row), std::move(by_bag), num_rows, place_, rows.dtype};
    }
    const int64_t count = starts != nullptr ? features + 2 : 1;
    const auto words = call.scratch<int64_t>(count);
    copy_indices(call, Indices(&log.record()->claims, 1), Indices(words.get(), 1));
    if (starts != nullptr) {
      write_feature_starts(call, *starts, features, words.get() + 1);
    }
    Route route(call, std::move(by_row), std::move(by_bag), num_rows, place_, rows.dtype,
                Indices(words.get(), count));
    if (route.other_words()[0] != 0) {
      log.raise();
    }
    return route;
  }

  // `parts` has the rows of each result, which together are those of `output`.
  Routed finish(Route made, int64_t num_rows, bool with_lengths, const Shape& output,
                int64_t inputs, const std::vector<int64_t>& parts) const {
    const auto held = std::make_shared<Held>(Held{std::move(made), empty_, output, inputs});
    Route& route = held->route;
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

  Call call;
  FaultLog log{call, /*may_defer=*/false};
  Matrix rows;  // an empty matrix of the table's width and type

 private:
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
  Router router("the table", like, {rank, shards});
  const ListedBags listed(arrays, layouts, table_rows.size());
  std::vector<int64_t> first_ids{0};
  for (const int64_t rows : table_rows) {
    require_count("the number of rows", rows, kMaxRows);
    first_ids.push_back(first_ids.back() + divide_up(rows, shards) * shards);
    require_count("the number of rows of all tables", first_ids.back(), kMaxRows);
  }
  Checks checks(router.call);
  std::vector<const Bags*> checked;
  std::vector<int64_t> parts;
  int64_t total = 0;
  for (int64_t i = 0; i < listed.size(); ++i) {
    const int64_t rows = table_rows[listed.table(i)];
    const Bags& bags = listed[i].read(router.call, checks, rows, router.rows.dtype);
    checked.push_back(&bags);
    parts.push_back(bags.num_bags);
    total += bags.num_ids;
  }
  require_count("the number of ids of all features", total, kMaxIds);
  waits_to_read() ? checks.start(router.log.record()) : checks.run();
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
    return join_features(router.call, some, router.rows);
  };
  return router.finish(router.route(joined(features[0]), joined(features[1]), first_ids.back()),
                       first_ids.back(), may_pool, {num_bags, router.rows.width}, num_ids, parts);
}

// Returns whether the owners should pool each of the layout's features. `starts` has the first
// entry of each of the input's features.
std::vector<bool> pooled_at_owners(const StackLayout& layout, const int64_t* starts, int64_t batch,
                                   int64_t shards) {
  std::vector<bool> pooled;
  for (const StackFeature& feature : layout.features) {
    const int64_t count = starts[feature.position + 1] - starts[feature.position];
    pooled.push_back(pools_at_owners(count, batch, feature.rows, shards));
  }
  return pooled;
}

// The output is the whole stack's, of which this matrix has some columns.
Routed route_stack(const Tensor& like, int64_t num_rows, const Tensor& handle, int64_t matrix,
                   const Tensor& ids, const OptionalTensor& offsets, const OptionalTensor& weights,
                   bool may_pool, int64_t shards, int64_t rank) {
  Router router("the table", like, {rank, shards});
  Call& call = router.call;
  Plan& plan = Handles<Plan>::find("plan", handle);
  require_count("matrix", matrix, std::ssize(plan.layouts) - 1);
  const SharedLayout layout =
      fit_layout("the plan", plan.layouts[matrix], num_rows, router.rows.width);
  Checks checks(call);
  StackInput input = StackArguments{ids, offsets, weights}.read(
      call, layout->num_inputs, router.rows.dtype, checks, router.log.record());
  if (std::ranges::count(layout->features, kHasHoles, &StackFeature::padding_id) > 0) {
    input.has_holes = may_have_holes(call, input.bags.ids);
  }
  Matrix out = router.rows;
  out.rows = input.batch;
  out.width = out.row_stride = layout->num_columns;
  const bool has_choice = may_pool && !weights && offsets;
  const auto route_with = [&](const std::vector<bool>& pooled) {
    std::array<StackLayout, 2> split;  // the features that go by row, and by bag
    split.fill({layout->num_inputs, layout->num_columns, layout->width, {}});
    for (size_t i = 0; i < layout->features.size(); ++i) {
      split.at(i < pooled.size() && pooled[i] ? 1 : 0).features.push_back(layout->features[i]);
    }
    RoutedBags by_row = stack_features(call, split[0], input, out, router.log.record());
    RoutedBags by_bag = stack_features(call, split[1], input, out, router.log.record());
    return router.route(std::move(by_row), std::move(by_bag), num_rows,
                        has_choice ? &input : nullptr, layout->num_inputs);
  };
  const auto finish = [&](Route route) {
    return router.finish(std::move(route), num_rows, may_pool, {out.rows, out.width},
                         input.bags.num_ids, {input.batch});
  };
  if (!has_choice) {
    return finish(route_with({}));
  }
  if (!waits_to_read()) {
    const std::vector<int64_t> starts = feature_starts(call, input, layout->num_inputs);
    return finish(route_with(pooled_at_owners(*layout, starts.data(), input.batch, shards)));
  }
  // Choosing which features the owners pool needs the features' sizes, and reading those would cost
  // a GPU a wait. So this tries the last call's choice, reads the sizes in the route's own wait,
  // and routes again if the choice was wrong.
  std::vector<bool>& last = plan.last_pooled[matrix];
  last.resize(layout->features.size());
  Route route = route_with(last);
  const auto right = pooled_at_owners(*layout, route.other_words().data() + 1, input.batch, shards);
  return finish(right == last ? std::move(route) : route_with(last = right));
}

// Routes CSR input, with each replica as one shard. The entries stay in their order.
Routed route_csr(const Tensor& like, const Tensor& pointers, const Tensor& samples,
                 const Tensor& tokens, const Tensor& gains, int64_t minibatches, int64_t input_size,
                 int64_t table_rows, int64_t cores, int64_t replicas, int64_t rank) {
  const Topology topology(replicas, cores, minibatches);
  Router router("embedding_table", like, {rank, replicas});
  const CsrEntries entries = CsrTensors{pointers, samples, tokens, gains}.decode(
      router.call, topology, input_size, table_rows, router.rows.dtype);
  interleave_shards(router.call, entries.bags.ids, table_rows, replicas);
  RoutedBags bags{{router.rows, entries.bags}, {}, {entries.ids, entries.samples, entries.gains}};
  bags.term.grad.rows = input_size;
  return router.finish(router.route(std::move(bags), {}, table_rows * replicas),
                       table_rows * replicas, /*with_lengths=*/false,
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
