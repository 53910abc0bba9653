// The stack ops of exported and compiled models, which pass layout strings in place of a plan, and
// their gradients.
#include "core/limits.h"
#include "device/device.h"
#include "lookup/bag_gains.h"
#include "lookup/indexing.h"
#include "lookup/products.h"
#include "ops/bag_arguments.h"
#include "ops/lookup.h"
#include "ops/register.h"

namespace tsg {
namespace {

using Texts = std::vector<std::string>;

const Tensor& first_of(const char* name, const Tensors& tensors) {
  require(!tensors.empty(), name, " is empty");
  return tensors[0];
}

Tensor embedding_stack(const Tensors& tables, const Texts& layouts, const Tensor& ids,
                       const OptionalTensor& offsets, const OptionalTensor& weights,
                       const std::vector<bool>& sparse_gradient) {
  first_of("tables", tables);
  require_length("sparse_gradient", sparse_gradient.size(), tables.size());
  return look_up({plan_of_layouts(layouts, tables.size()), tables, {ids, offsets, weights}})[0];
}

// One matrix's bags in a stack's input, with the gradient of the whole output.
class StackGradient {
 public:
  StackGradient(Call& call, const Tensor& grad, const std::string& text, int64_t num_rows,
                const StackArguments& arguments)
      : checks_(call) {
    const SharedLayout layout = fit_layout("layout", parse_layout("layout", text), num_rows);
    const Matrix source = call.float_rows("grad", grad);
    require_dims("grad", grad, 2);
    FaultLog log(call, /*may_defer=*/true);
    StackInput input =
        arguments.read(call, layout->num_inputs, source.dtype, checks_, log.record());
    input.may_wait = false;  // so that the sizes follow from those of the arguments
    require_output_shape(source, *layout, input);
    bags_.emplace(call, *layout, input, source, log.record());
    log.raise();
  }

  const StackedBags& bags() const { return bags_.value(); }

 private:
  Checks checks_;
  std::optional<StackedBags> bags_;
};

// Rewrites one matrix's gradient as plain bags in "sum" mode, because a compiler can trace tensors
// but not a handle. The bags have holes and no last offset, and there are as many ids as in the
// input.
std::tuple<Tensor, Tensor, Tensor, Tensor> unstack(const Tensor& grad, int64_t num_rows,
                                                   const Tensor& ids, const OptionalTensor& offsets,
                                                   const OptionalTensor& weights,
                                                   const std::string& layout) {
  Call call("grad", grad);
  const StackGradient gradient(call, grad, layout, num_rows, {ids, offsets, weights});
  const Term& term = gradient.bags().term();
  const Tensor values = call.empty({term.bags.num_bags, term.grad.width}, grad.scalar_type());
  const Tensor rows = call.empty({ids.numel()}, ScalarType::Long);
  const Tensor starts = call.empty({term.bags.num_bags}, ScalarType::Long);
  const Tensor gains = call.empty({ids.numel()}, sum_type(grad.scalar_type()));
  gather_rows(call, term.grad, term.grad_rows, new_rows(values));
  write_offsets(call, term.bags, new_indices(starts));
  write_entries(call, term.bags, term.grad.dtype, new_indices(rows), gains.mutable_data_ptr());
  return {values, rows, starts, gains};
}

Tensor stack_weights_grad(const Tensor& grad, const Tensors& tables, const Texts& layouts,
                          const Tensor& ids, const OptionalTensor& offsets, const Tensor& weights) {
  Call call({"tables", 0}, first_of("tables", tables));
  const Plan plan = plan_of_layouts(layouts, tables.size());
  call.indices("ids", ids);
  require_float("grad", grad);
  Tensor out = call.empty(shape_of(ids), sum_type(grad.scalar_type()));
  // Features that no matrix reads keep these zeros.
  zero_bytes(call, out.mutable_data_ptr(), out.numel() * int64_t(out.element_size()));
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    const Matrix table = call.table({"tables", i}, tables[i]);
    require_dims({"tables", i}, tables[i], 2);
    require_type({"tables", i}, tables[i], grad.scalar_type());
    fit_layout({"layouts", i}, plan.layouts[i], table.rows, table.width);
    const StackGradient gradient(call, grad, layouts[i], table.rows, {ids, offsets, weights});
    const int64_t entries = gradient.bags().term().bags.num_ids;
    const auto positions = call.scratch<int32_t>(entries);
    gradient.bags().write_input_positions(positions.get());
    weight_gradient(call, gradient.bags().term(), table, out.mutable_data_ptr(),
                    Indices(positions.get(), entries));
  }
  return out;
}

// Joins the bags of several features, each in EmbeddingBag's form, into the one input of a stack.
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
  implement<unstack>(library, "_unstack");
  implement<stack_weights_grad>(library, "_embedding_stack_weights_grad");
  implement<join_stack_input>(library, "join_features");
}

}  // namespace tsg
