// TensorFlow's sparse segment reductions and their gradients.
#include "core/limits.h"
#include "device/checks.h"
#include "lookup/indexing.h"
#include "ops/register.h"
#include "ops/row_gradient.h"

namespace tsg {
namespace {

Bags read_entries(Call& call, const Tensor& indices, const Tensor& segment_ids, Mode mode) {
  Bags bags;
  bags.ids = call.index_vector("indices", indices);
  bags.bag_of_entry = call.index_vector("segment_ids", segment_ids);
  bags.num_ids = bags.ids.size;
  bags.mode = mode;
  require(bags.bag_of_entry.size == bags.num_ids, "indices has ", bags.num_ids,
          " elements, but segment_ids has ", bags.bag_of_entry.size);
  return bags;
}

template <Mode kMode>
Tensor reduce(const Tensor& data, const Tensor& indices, const Tensor& segment_ids,
              std::optional<int64_t> num_segments, bool /*sparse_gradient*/) {
  Call call("data", data);
  const Matrix table = call.table("data", data);
  const bool integer_sum = kMode == Mode::kSum && is_integer(data.scalar_type());
  if (!integer_sum) {
    require_float("data", data);
  }
  require_count("num_segments", num_segments.value_or(0), kMaxIds);
  Bags bags = read_entries(call, indices, segment_ids, kMode);
  const Indices segments = std::exchange(bags.bag_of_entry, {});
  Checks checks(call);
  checks.in_range("indices", bags.ids, table.rows, "data's rows");
  checks.sorted_in_range("segment_ids", segments, num_segments.value_or(kMaxIds),
                         num_segments ? "num_segments" : "segments in one call");
  checks.run();

  bags.num_bags = num_segments ? *num_segments : count_segments(call, segments);
  Tensor out = call.empty(with_leading({bags.num_bags}, data), data.scalar_type());
  if (out.numel() == 0) {
    return out;
  }
  const auto offsets = call.scratch<int32_t>(bags.num_bags + 1);
  bags.offsets = Indices(offsets.get(), bags.num_bags + 1);
  offsets_from_segment_ids(call, segments, bags.offsets);
  if (integer_sum) {
    pool_integers(call, table, bags, new_rows(out));
  } else {
    Lookup(call, table, bags).write(new_rows(out));
  }
  return out;
}

RowGradient segment_gradient(Call& call, const Tensor& grad, const Tensor& indices,
                             const Tensor& segment_ids, Mode mode, const char* rows_name,
                             int64_t rows) {
  const Matrix source = call.float_rows("grad", grad);
  require_count(rows_name, rows, kMaxRows);
  require_count("the number of rows of grad", source.rows, kMaxIds);
  Bags bags = read_entries(call, indices, segment_ids, mode);
  bags.num_bags = source.rows;
  Checks checks(call);
  checks.in_range("indices", bags.ids, rows, rows_name);
  checks.in_range("segment_ids", bags.bag_of_entry, source.rows, "grad's rows");
  checks.run();
  return {call, source, bags, rows};
}

template <Mode kMode>
Tensor grad(const Tensor& grad, const Tensor& indices, const Tensor& segment_ids, int64_t rows) {
  Call call("grad", grad);
  const auto gradient =
      segment_gradient(call, grad, indices, segment_ids, kMode, "output_dim0", rows);
  return dense_gradient(call, gradient, with_leading({rows}, grad), grad.scalar_type());
}

template <Mode kMode>
std::tuple<Tensor, Tensor> grad_v2(const Tensor& grad, const Tensor& indices,
                                   const Tensor& segment_ids, int64_t rows) {
  Call call("grad", grad);
  const auto gradient =
      segment_gradient(call, grad, indices, segment_ids, kMode, "dense_output_dim0", rows);
  const auto result = compact_gradient(call, gradient, with_leading({}, grad), grad.scalar_type(),
                                       indices.scalar_type());
  return {result.values, result.rows};
}

}  // namespace

TSG_KERNELS(library) {
  implement<reduce<Mode::kSum>>(library, "sparse_segment_sum");
  implement<reduce<Mode::kMean>>(library, "sparse_segment_mean");
  implement<reduce<Mode::kSqrtN>>(library, "sparse_segment_sqrt_n");
  implement<grad<Mode::kSum>>(library, "sparse_segment_sum_grad");
  implement<grad<Mode::kMean>>(library, "sparse_segment_mean_grad");
  implement<grad<Mode::kSqrtN>>(library, "sparse_segment_sqrt_n_grad");
  implement<grad_v2<Mode::kSum>>(library, "sparse_segment_sum_grad_v2");
  implement<grad_v2<Mode::kMean>>(library, "sparse_segment_mean_grad_v2");
  implement<grad_v2<Mode::kSqrtN>>(library, "sparse_segment_sqrt_n_grad_v2");
}

}  // namespace tsg
