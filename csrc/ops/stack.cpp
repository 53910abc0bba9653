// The lookup of many features into one matrix, and its gradients.
#include "core/limits.h"
#include "device/device.h"
#include "index/compact.h"
#include "lookup/bag_gains.h"
#include "lookup/indexing.h"
#include "ops/bag_arguments.h"
#include "ops/compact_arguments.h"
#include "ops/register.h"
#include "ops/row_gradient.h"
#include "ops/stack_arguments.h"

namespace tsg {
namespace {

using Texts = std::vector<std::string>;

const Tensor& first_of(const char* name, const Tensors& tensors) {
  require(!tensors.empty(), name, " is empty");
  return tensors[0];
}

// A stack's matrices with their layouts, and one input.
class Stack {
 public:
  // `row_counts` is for matrices that store fewer rows than they stand for.
  Stack(const char* name, const Tensors& tables, const Texts& layouts,
        const StackArguments& arguments, const std::vector<int64_t>* row_counts = nullptr)
      : call({name, 0}, first_of(name, tables)),
        type_(tables[0].scalar_type()),
        log_(call, /*may_defer=*/true) {
    require_length("layouts", layouts.size(), tables.size());
    for (int64_t i = 0; i < std::ssize(tables); ++i) {
      const Matrix& rows = matrices.emplace_back(call.table({name, i}, tables[i]));
      require_dims({name, i}, tables[i], 2);
      require_float({name, i}, tables[i]);
      require_type({name, i}, tables[i], type_);
      layouts_.push_back(read_layout({"layouts", i}, layouts[i],
                                     row_counts != nullptr ? (*row_counts)[i] : rows.rows,
                                     rows.width));
    }
    require_whole_output(layouts_);
    input = arguments.read(call, *layouts_[0], matrices[0].dtype, checks_, log_.record());
  }

  Shape output_shape() const { return {input.batch, layouts_[0]->num_columns}; }

  // Checks the ids, and calls `body(i, bags)` for each matrix, with its bags placed in `joined`.
  template <class Body>
  void for_each_matrix(const Matrix& joined, const Body& body) const {
    std::vector<StackedBags> bags;
    bags.reserve(matrices.size());
    for_each_part(call, std::ssize(matrices), [&](int64_t i) {
      bags.emplace_back(call, *layouts_[i], input, joined, log_.record(), matrices[i].data);
    });
    log_.raise();
    for_each_part(call, std::ssize(matrices), [&](int64_t i) { body(i, bags[i]); });
  }

  // `pool(i, term)` writes the sums of one matrix to the places of `term`.
  template <class Pool>
  Tensor look_up(const Pool& pool) const {
    Tensor out = call.empty(output_shape(), type_);
    for_each_matrix(new_rows(out),
                    [&](int64_t i, const StackedBags& bags) { pool(i, bags.term()); });
    return out;
  }

  Tensor look_up() const {
    return look_up([&](int64_t i, const Term& term) {
      Lookup(call, matrices[i], term.bags, term.grad_rows).write(term.grad);
    });
  }

  Call call;
  std::vector<Matrix> matrices;
  StackInput input;

 private:
  ScalarType type_;
  FaultLog log_;
  Checks checks_{call};
  std::vector<SharedLayout> layouts_;
};

Tensor embedding_stack(const Tensors& tables, const Texts& layouts, const Tensor& ids,
                       const OptionalTensor& offsets, const OptionalTensor& weights,
                       const std::vector<bool>& sparse_gradient) {
  require_length("sparse_gradient", sparse_gradient.size(), tables.size());
  return Stack("tables", tables, layouts, {ids, offsets, weights}).look_up();
}

// The same. With `id_type` it also returns copies of the ids and the offsets for a backward pass.
std::tuple<Tensor, OptionalTensor, OptionalTensor> look_up_stack(
    const Tensors& tables, const Texts& layouts, const Tensor& ids, const OptionalTensor& offsets,
    const OptionalTensor& weights, std::optional<ScalarType> id_type) {
  const Stack stack("tables", tables, layouts, {ids, offsets, weights});
  if (!id_type) {
    return {stack.look_up(), std::nullopt, std::nullopt};
  }
  for (const Matrix& matrix : stack.matrices) {
    require_id_type(*id_type, matrix.rows);
  }
  const Tensor own_ids = stack.call.empty(shape_of(ids), *id_type);
  copy_ids(stack.call, stack.input.bags.ids, new_indices(own_ids));
  OptionalTensor own_offsets;
  if (offsets) {
    own_offsets = stack.call.empty(shape_of(*offsets), *id_type);
    write_offsets(stack.call, stack.input.bags, new_indices(*own_offsets));
  }
  return {stack.look_up(), own_ids, own_offsets};
}

Tensor compact_embedding_stack(const Tensors& rows, const Tensors& coarse, const Tensors& fine,
                               const std::vector<int64_t>& num_embeddings, const Texts& layouts,
                               const Tensor& ids, const OptionalTensor& offsets,
                               const OptionalTensor& weights) {
  require_length("coarse", coarse.size(), rows.size());
  require_length("fine", fine.size(), rows.size());
  require_length("num_embeddings", num_embeddings.size(), rows.size());
  Stack stack("rows", rows, layouts, {ids, offsets, weights}, &num_embeddings);
  std::vector<CompactIndex> indices;
  indices.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    indices.push_back(
        read_compact_index(stack.call, coarse[i], fine[i], num_embeddings[i], stack.matrices[i]));
  }
  const auto missed = zeroed<int64_t>(stack.call, std::ssize(rows));
  Tensor out = stack.look_up([&](int64_t i, const Term& term) {
    Bags bags = term.bags;  // on a GPU they may have skipped ids beside padding
    bags.padding_id = waits_to_read() ? kSkippedId : bags.padding_id;
    pool_compact(stack.call, indices[i], stack.matrices[i], bags, term.grad, missed.get() + i,
                 term.grad_rows);
  });
  if (const auto first = first_to_miss(stack.call, missed.get(), std::ssize(rows))) {
    fail_damaged(indices[*first]);
  }
  return out;
}

RowGradient row_gradient(Call& call, const Tensor& grad, int64_t num_rows,
                         const StackLayout& layout, const StackArguments& arguments) {
  const Matrix source = call.float_rows("grad", grad);
  require_dims("grad", grad, 2);
  Checks checks(call);
  const FaultLog log(call, /*may_defer=*/true);
  const StackInput input = arguments.read(call, layout, source.dtype, checks, log.record());
  require_output_shape(source, layout, input);
  const StackedBags bags(call, layout, input, source, log.record());
  log.raise();
  return {call, {&bags.term(), 1}, num_rows};
}

std::tuple<Tensor, Tensor> stack_sparse_grad(const Tensor& grad, int64_t num_rows,
                                             const Tensor& ids, const OptionalTensor& offsets,
                                             const OptionalTensor& weights, const std::string& text,
                                             bool keep_precision) {
  Call call("grad", grad);
  const SharedLayout layout = read_layout("layout", text, num_rows);
  const ScalarType type = keep_precision ? sum_type(grad.scalar_type()) : grad.scalar_type();
  const auto result =
      compact_gradient(call, row_gradient(call, grad, num_rows, *layout, {ids, offsets, weights}),
                       {layout->width}, type, ScalarType::Long);
  return {result.values, result.rows};
}

Tensor stack_dense_grad(const Tensor& grad, int64_t num_rows, const Tensor& ids,
                        const OptionalTensor& offsets, const OptionalTensor& weights,
                        const std::string& text) {
  Call call("grad", grad);
  const SharedLayout layout = read_layout("layout", text, num_rows);
  return dense_gradient(call, row_gradient(call, grad, num_rows, *layout, {ids, offsets, weights}),
                        {num_rows, layout->width}, grad.scalar_type());
}

Tensor stack_weights_grad(const Tensor& grad, const Tensors& tables, const Texts& layouts,
                          const Tensor& ids, const OptionalTensor& offsets, const Tensor& weights) {
  Stack stack("tables", tables, layouts, {ids, offsets, weights});
  Call& call = stack.call;
  const Matrix source = call.float_rows("grad", grad);
  require_type("grad", grad, tables[0].scalar_type());
  require_shape("grad", grad, stack.output_shape());
  Tensor out = call.empty(shape_of(ids), sum_type(grad.scalar_type()));
  const int64_t bytes = sum_bytes(source.dtype);
  zero_bytes(call, out.mutable_data_ptr(), out.numel() * bytes);  // for features that none reads
  stack.for_each_matrix(source, [&](int64_t i, const StackedBags& bags) {
    const int64_t entries = bags.term().bags.num_ids;
    const auto positions = call.scratch<int32_t>(entries);
    bags.write_input_positions(positions.get());
    weight_gradient(call, bags.term(), stack.matrices[i], out.mutable_data_ptr(),
                    Indices(positions.get(), entries));
  });
  return out;
}

// Each feature's bags, as EmbeddingBag takes them, become the one input of a stack.
std::tuple<Tensor, Tensor> join_stack_input(const Tensors& ids,
                                            const std::vector<OptionalTensor>& offsets,
                                            const std::vector<bool>& include_last_offset,
                                            const Texts& names) {
  Call call({"ids", 0}, first_of("ids", ids));
  require_length("offsets", offsets.size(), ids.size());
  require_length("include_last_offset", include_last_offset.size(), ids.size());
  require_length("names", names.size(), ids.size());
  Checks checks(call);
  std::vector<const Bags*> kept;
  int64_t total = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    const BagArguments arguments{
        ids[i],       offsets[i], std::nullopt,    Mode::kSum, include_last_offset[i],
        std::nullopt, -1,         names[i].c_str()};
    const Bags& bags =
        *kept.emplace_back(&arguments.read_but_trust_ids(call, checks, 0, DType::kFloat32));
    require(bags.num_bags == kept[0]->num_bags, "feature '", names[i], "' has ", bags.num_bags,
            " bags, but '", names[0], "' has ", kept[0]->num_bags);
    total += bags.num_ids;
  }
  require_count("the number of ids", total, kMaxIds);
  checks.run_or_defer();
  std::vector<Bags> features(kept.size());
  std::ranges::transform(kept, features.begin(), [](const Bags* bags) { return *bags; });
  const int64_t num_bags = std::ssize(ids) * features[0].num_bags;
  require_count("the number of bags", num_bags, kMaxIds - 1);
  const Tensor all_ids = call.empty({total}, ScalarType::Long);
  const Tensor all_offsets = call.empty({num_bags + 1}, ScalarType::Long);
  join_bags(call, features, new_indices(all_ids), new_indices(all_offsets));
  return {all_ids, all_offsets};
}

}  // namespace

TSG_KERNELS(library) {
  implement<embedding_stack>(library, "embedding_stack");
  implement<look_up_stack>(library, "_look_up_stack", "embedding_stack");
  implement<compact_embedding_stack>(library, "compact_embedding_stack");
  implement<stack_sparse_grad>(library, "_embedding_stack_grad");
  implement<stack_dense_grad>(library, "_embedding_stack_dense_grad");
  implement<stack_weights_grad>(library, "_embedding_stack_weights_grad");
  implement<join_stack_input>(library, "join_features");
}

}  // namespace tsg
