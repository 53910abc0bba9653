// TensorFlow's SparseCore ops, for one replica, as front ends to the two products.
#include "kernels/csr_decode.h"
#include "kernels/products.h"
#include "ops/register.h"
#include "ops/update_arguments.h"

namespace tsg {
namespace {

using Limit = std::optional<double>;

struct CsrTensors {
  const Tensor& row_pointers;
  const Tensor& sample_ids;
  const Tensor& token_ids;
  const Tensor& gains;

  CsrEntries decode(Call& call, const Topology& topology, int64_t samples, int64_t table_rows,
                    DType dtype) const {
    CsrInput input{call.index_vector("row_pointers", row_pointers),
                   call.index_vector("sorted_sample_ids", sample_ids),
                   call.index_vector("sorted_token_ids", token_ids),
                   call.gains("sorted_gains", gains, dtype),
                   gains.numel(),
                   dtype};
    require_dims("sorted_gains", gains, 1);
    return decode_csr(call, input, topology, samples, table_rows);
  }
};

std::tuple<Tensor, Tensor, Tensor> as_bags(const Call& call, const Bags& entries, DType dtype) {
  const Tensor ids = call.empty({entries.num_ids}, ScalarType::Long);
  const Tensor offsets = call.empty({entries.num_bags + 1}, ScalarType::Long);
  const Tensor gains = call.empty(
      {entries.num_ids}, dtype == DType::kFloat64 ? ScalarType::Double : ScalarType::Float);
  order_by_sample(call, entries, dtype, new_indices(ids), new_indices(offsets),
                  gains.mutable_data_ptr());
  return {ids, offsets, gains};
}

std::tuple<Tensor, Tensor, Tensor> csr_to_bags(const Tensor& pointers, const Tensor& samples,
                                               const Tensor& tokens, const Tensor& gains,
                                               int64_t minibatches, int64_t input_size,
                                               int64_t table_rows, int64_t replicas,
                                               int64_t cores) {
  Call call("row_pointers", pointers);
  const DType dtype = call.float_rows("sorted_gains", gains).dtype;
  const CsrEntries entries = CsrTensors{pointers, samples, tokens, gains}.decode(
      call, {replicas, cores, minibatches}, input_size, table_rows, dtype);
  return as_bags(call, entries.bags, dtype);
}

Tensor matmul(const Tensor& pointers, const Tensor& samples, const Tensor& tokens,
              const Tensor& gains, const Tensor& table, int64_t minibatches, int64_t input_size,
              int64_t cores) {
  Call call("embedding_table", table);
  const Matrix source = call.table("embedding_table", table);
  require_dims("embedding_table", table, 2);
  require_float("embedding_table", table);
  const CsrEntries entries = CsrTensors{pointers, samples, tokens, gains}.decode(
      call, {1, cores, minibatches}, input_size, source.rows, source.dtype);
  Tensor out = call.empty({input_size, source.width}, table.scalar_type());
  const auto [ids, offsets, weights] = as_bags(call, entries.bags, source.dtype);
  Bags bags = entries.bags;
  bags.bag_of_entry = {};
  bags.ids = new_indices(ids);
  bags.offsets = new_indices(offsets);
  bags.weights = weights.const_data_ptr();
  Lookup(call, source, bags).write(new_rows(out));
  return out;
}

// The learning rate may stay on the CPU, which saves CUDA a wait.
double read_learning_rate(const Call& call, const Tensor& rate) {
  require(rate.defined(), "learning_rate is None, but must be a tensor");
  require(rate.numel() == 1, "learning_rate has shape ", ShapeOf{rate},
          ", but must have one element");
  require_float("learning_rate", rate);
  require_storage("learning_rate", rate);
  const Matrix cell = view_as_matrix(rate, 0).value();
  return with_float_type(cell.dtype, [&]<class T>() -> double {
    return Sum<T>(rate.is_cpu() ? *cell.row<T>(0) : read_value(call, cell.row<T>(0)));
  });
}

void ftrl_in_place(const Tensor& pointers, const Tensor& samples, const Tensor& tokens,
                   const Tensor& gains, const Tensor& grad, const Tensor& learning_rate,
                   const Tensor& table, const Tensor& accumulator, const Tensor& linear,
                   int64_t minibatches, bool multiply_linear_by_lr, double beta, double lr_power,
                   double l1, double l2, const std::string& table_name, Limit clip_min,
                   Limit clip_max, int64_t cores) try {
  Call call("embedding_table", table);
  Writes writes(call);
  Update update;
  update.table = read_parameter(writes, "embedding_table", table);
  require_dims("embedding_table", table, 2);
  update.first_slot = read_slot(writes, "accumulator", accumulator, table);
  update.second_slot = read_slot(writes, "linear", linear, table);
  const Matrix source = call.float_rows("activation_gradients", grad);
  require_gradient_type("activation_gradients", grad, table);
  require_shape("activation_gradients", grad, {source.rows, update.table.width});
  writes.input("activation_gradients", grad);
  writes.require_disjoint();
  const FtrlSettings settings{.lr = read_learning_rate(call, learning_rate),
                              .lr_power = lr_power,
                              .l1 = l1,
                              .l2 = l2,
                              .beta = beta,
                              .clip_min = clip_min.value_or(-HUGE_VAL),
                              .clip_max = clip_max.value_or(HUGE_VAL),
                              .multiply_linear_by_lr = multiply_linear_by_lr};
  check_settings(settings,
                 {"learning_rate", "learning_rate_power", "l1_regularization_strength",
                  "l2_regularization_strength", "multiply_linear_by_learning_rate"},
                 update.table.dtype);
  update.settings = settings;
  const CsrEntries entries = CsrTensors{pointers, samples, tokens, gains}.decode(
      call, {1, cores, minibatches}, source.rows, update.table.rows, source.dtype);
  RowGradient(call, source, entries.bags, update.table.rows).apply(update);
  writes.finish();
} catch (...) {
  rethrow_with_prefix(table_name.empty() ? "" : join("table '", table_name, "': "));
}

std::tuple<Tensor, Tensor, Tensor> ftrl(const Tensor& pointers, const Tensor& samples,
                                        const Tensor& tokens, const Tensor& gains,
                                        const Tensor& grad, const Tensor& learning_rate,
                                        const Tensor& table, const Tensor& accumulator,
                                        const Tensor& linear, int64_t minibatches,
                                        bool multiply_linear_by_lr, double beta, double lr_power,
                                        double l1, double l2, const std::string& table_name,
                                        Limit clip_min, Limit clip_max, int64_t cores) {
  const Call call("embedding_table", table);
  const auto copy = [&](const char* name, const Tensor& tensor) {
    call.require_usable(name, tensor);
    return call.copy(tensor, tensor.scalar_type());
  };
  const Tensor new_table = copy("embedding_table", table);
  const Tensor new_accumulator = copy("accumulator", accumulator);
  const Tensor new_linear = copy("linear", linear);
  ftrl_in_place(pointers, samples, tokens, gains, grad, learning_rate, new_table, new_accumulator,
                new_linear, minibatches, multiply_linear_by_lr, beta, lr_power, l1, l2, table_name,
                clip_min, clip_max, cores);
  return {new_table, new_accumulator, new_linear};
}

}  // namespace

TSG_KERNELS(library) {
  implement<csr_to_bags>(library, "_csr_to_bags");
  implement<matmul>(library, "sparse_dense_matmul_with_csr_input");
  implement<ftrl>(library, "sparse_dense_matmul_grad_with_ftrl_and_csr_input");
  implement<ftrl_in_place>(library, "sparse_dense_matmul_grad_with_ftrl_and_csr_input_");
}

}  // namespace tsg
