// The ops that make a plan, and that compute gradients from the resolved bags of its lookups.
#include "ops/plan.h"

#include "core/limits.h"
#include "device/device.h"
#include "lookup/bag_gains.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"
#include "ops/row_gradient.h"

namespace tsg {

Plan plan_of_layouts(const std::vector<std::string>& layouts, size_t matrices) {
  require_length("layouts", layouts.size(), matrices);
  Plan plan;
  for (int64_t i = 0; i < std::ssize(layouts); ++i) {
    plan.layouts.push_back(parse_layout({"layouts", i}, layouts[i]));
  }
  require_whole_output(plan.layouts);
  return plan;
}

Term ResolvedBags::term(Call& call, int64_t number, Name name, const Tensor& grad,
                        std::vector<std::shared_ptr<void>>& owner) const {
  require_count("the part of the lookup", number, std::ssize(parts) - 1);
  const Part& part = parts[number];
  const Matrix rows = call.float_rows(name, grad);
  require(grad.get_device_index() == device_index, name,
          " is not on the device of its lookup; move it there");
  require_shape(name, grad, {part.output_rows, part.output_columns});
  require(sum_type(grad.scalar_type()) == sum_type(part.type), name, " is ",
          TypeName{grad.scalar_type()}, ", but its lookup was ", TypeName{part.type});
  return part.stacked ? part.stacked->term_in(call, rows, owner) : Term{rows, part.bags};
}

namespace {

// `fields` has the fields of each feature, in the order of Python's Feature, without the name.
// `widths` has the width of each matrix in a stack's plan, and is otherwise empty. The device of
// `like` selects the library, CPU or CUDA, that will use the plan.
Tensor make_plan(const Tensor& /*like*/, const std::vector<int64_t>& fields,
                 const std::vector<std::string>& names, const std::vector<int64_t>& widths,
                 int64_t num_inputs, int64_t num_columns) {
  constexpr size_t kFields = 9;
  require(!names.empty(), "names is empty, but must name at least one feature");
  require_length("fields", fields.size(), names.size() * kFields);
  auto plan = std::make_shared<Plan>();
  std::vector<std::vector<WideFeature>> stacked(widths.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const int64_t* own = fields.data() + i * kFields;
    const auto [matrix, mode, with_last, padding, hash_table, first_row, rows, position, column] =
        std::to_array({own[0], own[1], own[2], own[3], own[4], own[5], own[6], own[7], own[8]});
    require_count("a feature's mode", mode, kUnpooledMode - (widths.empty() ? 0 : 1));
    require_count("a feature's matrix", matrix,
                  widths.empty() ? kMaxParts : std::ssize(widths) - 1);
    const auto pooling = mode == kUnpooledMode ? std::nullopt : std::optional(Mode(mode));
    require(hash_table < 0 || (pooling && padding == kHasHoles),
            "a hash table's feature must pool, and have holes");
    plan->features.push_back(
        {matrix, pooling, with_last != 0, listed_padding(padding), hash_table, position});
    if (!widths.empty()) {
      stacked[matrix].push_back({names[i], position, column, first_row, rows, padding, Mode(mode)});
    }
  }
  for (size_t m = 0; m < widths.size(); ++m) {
    std::ranges::stable_sort(stacked[m], {},
                             [](const WideFeature& f) { return std::pair(f.first_row, f.rows); });
    plan->layouts.push_back(
        make_layout("the plan", num_inputs, num_columns, widths[m], stacked[m]));
  }
  if (!widths.empty()) {
    require_whole_output(plan->layouts);
  }
  return Handles<Plan>::give(std::move(plan));
}

// The gradient of one part's matrix: dense, or as values with their distinct, ascending rows.
std::tuple<Tensor, OptionalTensor> resolved_grad(const Tensor& grad, const Tensor& handle,
                                                 int64_t number, bool dense, bool keep_precision) {
  Call call("grad", grad);
  const ResolvedBags& resolved = Handles<ResolvedBags>::find("resolved", handle);
  std::vector<std::shared_ptr<void>> memory;
  const Term term = resolved.term(call, number, "grad", grad, memory);
  const ResolvedBags::Part& part = resolved.parts[number];
  const RowGradient gradient(call, {&term, 1}, part.num_rows);
  const ScalarType type = keep_precision ? sum_type(grad.scalar_type()) : grad.scalar_type();
  if (dense) {
    return {dense_gradient(call, gradient, {part.num_rows, part.width}, type), std::nullopt};
  }
  const auto result = compact_gradient(call, gradient, {part.width}, type, ScalarType::Long);
  return {result.values, result.rows};
}

// Returns the gradient with respect to the per-sample weights of one output, as a vector. In a
// stack, features that no matrix reads get zeros.
Tensor resolved_weights_grad(const Tensor& grad, const Tensors& matrices, const Tensor& handle,
                             int64_t output) {
  Call call("grad", grad);
  const ResolvedBags& resolved = Handles<ResolvedBags>::find("resolved", handle);
  const bool is_stack = resolved.parts[0].stacked != nullptr;
  const int64_t count = std::ssize(resolved.parts);
  require_count("output", output, is_stack ? 0 : count - 1);
  const Shape shape = is_stack ? resolved.stack_input : Shape{resolved.parts[output].bags.num_ids};
  Tensor out = call.empty(shape, sum_type(grad.scalar_type()));
  zero_bytes(call, out.mutable_data_ptr(),
             is_stack ? out.numel() * int64_t(out.element_size()) : 0);
  std::vector<std::shared_ptr<void>> memory;
  for (int64_t i = output; i < (is_stack ? count : output + 1); ++i) {
    const ResolvedBags::Part& part = resolved.parts[i];
    const Name name("matrices", part.matrix);
    require(part.matrix < std::ssize(matrices), name, " is missing");
    require(part.bags.weights != nullptr || part.bags.num_ids == 0, "the lookup had no weights");
    const Matrix table = call.table(name, matrices[part.matrix]);
    require_type(name, matrices[part.matrix], grad.scalar_type());
    require_shape(name, matrices[part.matrix], {part.num_rows, part.width});
    weight_gradient(call, resolved.term(call, i, "grad", grad, memory), table,
                    out.mutable_data_ptr(), part.input_positions);
  }
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<make_plan>(library, "_make_plan");
  implement<resolved_grad>(library, "_resolved_grad");
  implement<resolved_weights_grad>(library, "_resolved_weights_grad");
}

}  // namespace tsg
