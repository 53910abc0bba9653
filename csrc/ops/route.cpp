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
#include "ops/register.h"
#include "ops/router.h"

namespace tsg {
namespace {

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
  const HeldRoute& first = Handles<HeldRoute>::find("route", routes[0]);
  Call call = first.call();
  Tensor out = call.empty(first.output, first.empty.scalar_type());
  for (size_t i = 0; i < routes.size(); ++i) {
    const HeldRoute& held = Handles<HeldRoute>::find("route", routes[i]);
    held.route.pool(call, held.read(call, "answers", answers[i], held.answers()),
                    held.read(call, "the output", out, held.output));
  }
  return out;
}

// Returns each query's gradient, as the other ranks' share and this rank's, and a flag for whether
// the gradients may overflow.
std::tuple<Tensors, Tensor> sum_queries(const Tensor& route, const Tensor& grad, double scale) {
  const HeldRoute& held = Handles<HeldRoute>::find("route", route);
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
  const HeldRoute& held = Handles<HeldRoute>::find("route", route);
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
  const HeldRoute& held = Handles<HeldRoute>::find("route", route);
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
  implement<route_csr>(library, "_route_csr", "sparse_dense_matmul_with_csr_input");
  implement<pool_answers>(library, "_pool_answers");
  implement<sum_queries>(library, "_sum_queries");
  implement<drop_unused_keys>(library, "_drop_unused_keys");
  implement<routed_weights_grad>(library, "_routed_weights_grad");
}

}  // namespace tsg
