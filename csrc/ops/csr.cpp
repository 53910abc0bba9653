// TensorFlow's SparseCore lookup, for one replica, as a front end to pooling.
#include "lookup/products.h"
#include "ops/csr_arguments.h"
#include "ops/register.h"

namespace tsg {
namespace {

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

}  // namespace

TSG_KERNELS(library) {
  implement<csr_to_bags>(library, "_csr_to_bags");
  implement<matmul>(library, "sparse_dense_matmul_with_csr_input");
}

}  // namespace tsg
