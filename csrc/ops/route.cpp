// The asking side of a sharded lookup. torch_sparsegrad/distributed does the exchange.
//
// Each _route op checks its input whole, so that once it has passed on every rank, the lookup can
// fail on none. It returns a handle, the queries' keys and lengths, and these sizes: the queries
// for each owner, the keys for each, and the rows of each result. `like` has the table's width,
// type and device.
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

using Routed = std::tuple<Tensor, Tensor, OptionalTensor, std::vector<int64_t>>;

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

// What the three ops share.
class Router {
 public:
  Router(Name name, const Tensor& like, int64_t shards)
      : call(name, like), shards_(shards), type_(like.scalar_type()) {
    require_dims(name, like, 2);
    require_float(name, like);
    require_shards(shards);
    rows = new_rows(call.empty({0, like.size(1)}, type_));
    rows.row_stride = larger<int64_t>(rows.width, 1);
  }

  // `parts` has the rows of each result, which together are those of `output`.
  Routed finish(RoutedBags by_row, RoutedBags by_bag, int64_t num_rows, bool with_lengths,
                const Shape& output, int64_t inputs, const std::vector<int64_t>& parts) const {
    const auto held = std::make_shared<Held>(
        Held{Route(call, std::move(by_row), std::move(by_bag), num_rows, shards_, rows.dtype),
             call.empty({0, rows.width}, type_), output, inputs});
    Route& route = held->route;
    const bool are_small = divide_up(num_rows, shards_) <= INT32_MAX;
    const Tensor keys =
        call.empty({route.num_keys()}, are_small ? ScalarType::Int : ScalarType::Long);
    const Tensor lengths = call.empty({with_lengths ? route.num_queries() : 0}, ScalarType::Int);
    route.write_queries(call, new_indices(keys), with_lengths ? new_indices(lengths) : Indices());
    std::vector<int64_t> sizes = route.queries();
    sizes.insert(sizes.end(), route.keys().begin(), route.keys().end());
    sizes.insert(sizes.end(), parts.begin(), parts.end());
    return {Handles<Held>::give(held), keys, with_lengths ? OptionalTensor(lengths) : std::nullopt,
            sizes};
  }

  Call call;
  Matrix rows;  // none yet, but as the table's

 private:
  int64_t shards_;
  ScalarType type_;
};

// The tables are numbered end to end, each from a multiple of `shards`. The output has every
// feature's bags, end to end.
Routed route_features(const Tensor& like, const std::vector<int64_t>& table_rows,
                      const std::vector<OptionalTensor>& arrays,
                      const std::vector<int64_t>& layouts, int64_t shards, bool may_pool) {
  Router router("the table", like, shards);
  const ListedBags listed(arrays, layouts, table_rows.size());
  std::vector<int64_t> first_ids{0};
  for (const int64_t rows : table_rows) {
    require_count("the number of rows", rows, kMaxRows);
    first_ids.push_back(first_ids.back() + divide_up(rows, shards) * shards);
    require_count("the number of rows of all tables", first_ids.back(), kMaxRows);
  }
  Checks checks(router.call);
  std::array<std::vector<PlacedBags>, 2> features;  // those that go by row, and by bag
  std::vector<int64_t> parts;
  int64_t num_bags = 0;
  int64_t num_ids = 0;
  for (int64_t i = 0; i < listed.size(); ++i) {
    const int64_t t = listed.table(i);
    const Bags& bags = listed[i].read(router.call, checks, table_rows[t], router.rows.dtype);
    const bool by_bag = may_pool && bags.weights == nullptr &&
                        pools_at_owners(bags.num_ids, bags.num_bags, table_rows[t], shards);
    features.at(by_bag ? 1 : 0)
        .push_back({bags, first_ids[t], first_ids[t] + table_rows[t], num_bags, num_ids});
    num_bags += parts.emplace_back(bags.num_bags);
    num_ids += bags.num_ids;
  }
  require_count("the number of ids of all features", num_ids, kMaxIds);
  checks.run();
  require_count("the number of bags of all features", num_bags, kMaxIds);
  const auto joined = [&](std::vector<PlacedBags>& some) {
    std::ranges::stable_sort(some, {}, &PlacedBags::first_id);
    return join_features(router.call, some, router.rows);
  };
  return router.finish(joined(features[0]), joined(features[1]), first_ids.back(), may_pool,
                       {num_bags, router.rows.width}, num_ids, parts);
}

// The output is the whole stack's, of which this matrix has some columns.
Routed route_stack(const Tensor& like, int64_t num_rows, const Tensor& plan, int64_t matrix,
                   const Tensor& ids, const OptionalTensor& offsets, const OptionalTensor& weights,
                   int64_t shards, bool may_pool) {
  Router router("the table", like, shards);
  Call& call = router.call;
  const auto& layouts = Handles<Plan>::find("plan", plan).layouts;
  require_count("matrix", matrix, std::ssize(layouts) - 1);
  const SharedLayout layout = fit_layout("the plan", layouts[matrix], num_rows, router.rows.width);
  Checks checks(call);
  const StackInput input = StackArguments{ids, offsets, weights}.read(call, layout->num_inputs,
                                                                      router.rows.dtype, checks);
  Matrix out = router.rows;
  out.rows = input.batch;
  out.width = out.row_stride = layout->num_columns;
  const auto bags_of = [&](const StackLayout& some) {
    return stack_features(call, some, input, out);
  };
  const auto finish = [&](RoutedBags by_row, RoutedBags by_bag) {
    return router.finish(std::move(by_row), std::move(by_bag), num_rows, may_pool,
                         {out.rows, out.width}, input.bags.num_ids, {input.batch});
  };
  if (!may_pool || weights) {
    return finish(bags_of(*layout), {});
  }
  const std::vector<int64_t> starts = feature_starts(call, input, layout->num_inputs);
  std::array<StackLayout, 2> split;  // the features that go by row, and by bag
  split.fill({layout->num_inputs, layout->num_columns, layout->width, {}});
  for (const StackFeature& feature : layout->features) {
    const int64_t count = starts[feature.position + 1] - starts[feature.position];
    StackLayout& own = split.at(pools_at_owners(count, input.batch, feature.rows, shards) ? 1 : 0);
    own.features.push_back(feature);
  }
  return finish(bags_of(split[0]), bags_of(split[1]));
}

// A replica is a shard. The entries stay in their order.
Routed route_csr(const Tensor& like, const Tensor& pointers, const Tensor& samples,
                 const Tensor& tokens, const Tensor& gains, int64_t minibatches, int64_t input_size,
                 int64_t table_rows, int64_t replicas, int64_t cores) {
  const Topology topology(replicas, cores, minibatches);
  Router router("embedding_table", like, replicas);
  const CsrEntries entries = CsrTensors{pointers, samples, tokens, gains}.decode(
      router.call, topology, input_size, table_rows, router.rows.dtype);
  interleave_shards(router.call, entries.bags.ids, table_rows, replicas);
  RoutedBags bags{{router.rows, entries.bags}, {}, {entries.ids, entries.samples, entries.gains}};
  bags.term.grad.rows = input_size;
  return router.finish(std::move(bags), {}, table_rows * replicas, /*with_lengths=*/false,
                       {input_size, router.rows.width}, entries.bags.num_ids, {input_size});
}

void pool_answers(const Tensor& route, const Tensor& answers, const Tensor& out) {
  const Held& held = Handles<Held>::find("route", route);
  Call call = held.call();
  const Matrix target = held.read(call, "out", out, held.output);
  require(out.is_contiguous(), "out must be contiguous");
  held.route.pool(call, held.read(call, "answers", answers, held.answers()), target);
}

std::tuple<Tensor, bool> sum_queries(const Tensor& route, const Tensor& grad, double scale) {
  const Held& held = Handles<Held>::find("route", route);
  Call call = held.call();
  const Matrix source = held.read(call, "grad", grad, held.output);
  const Tensor sums = call.empty(held.answers(), sum_type(grad.scalar_type()));
  held.route.sum(call, source, scale, new_rows(sums));
  return {sums, held.route.may_overflow(call, new_rows(sums))};
}

// For a route of features, whose output has a row for each bag.
Tensor drop_unused_keys(const Tensor& route, const Tensor& keys, const Tensor& used) {
  const Held& held = Handles<Held>::find("route", route);
  Call call = held.call();
  require(held.output[1] == held.empty.size(1), "route is a stack's, which uses all its features");
  const Indices given = call.indices("keys", keys);
  require_shape("keys", keys, {held.route.num_keys()});
  const Tensor flags = call.contiguous("used", used);
  require_type("used", used, ScalarType::Bool);
  require_shape("used", used, {held.output[0]});
  Tensor result = call.empty({given.size}, keys.scalar_type());
  copy_indices(call, given, new_indices(result));
  held.route.drop_unused(call, static_cast<const bool*>(flags.const_data_ptr()),
                         new_indices(result));
  return result;
}

// A value for each id of the input, which is 0 for the features of a stack's other matrices.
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
  implement<pool_answers>(library, "_pool_answers_");
  implement<sum_queries>(library, "_sum_queries");
  implement<drop_unused_keys>(library, "_drop_unused_keys");
  implement<routed_weights_grad>(library, "_routed_weights_grad");
}

}  // namespace tsg
