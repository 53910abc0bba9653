// Every op's schema. A released schema is frozen: exported models name it. docs/ops.md has the
// contracts, and the file named above each group has its checks.
#include <torch/csrc/stable/library.h>

#include <string>

#include "core/error.h"
#include "ops/csr_update_ops.h"

namespace {

std::string csr_update_schema(const tsg::CsrUpdateOp& op, bool in_place, const std::string& csr,
                              const std::string& minibatches) {
  std::string schema = op.name(in_place) + "(" + csr;
  schema += "Tensor activation_gradients, Tensor learning_rate, ";
  std::string results;
  char alias = 'a';
  for (const char* written : op.written) {
    schema += tsg::join("Tensor", in_place ? tsg::join("(", alias++, "!) ") : " ", written, ", ");
    results += tsg::join(results.empty() ? "" : ", ", "Tensor updated_", written);
  }
  schema += minibatches;
  for (const tsg::CsrSetting& setting : op.settings) {
    schema += tsg::join(setting.is_flag ? "bool " : "float ", setting.argument, ", ");
  }
  return tsg::join(schema,
                   "str table_name='', float? clip_weight_min=None, float? clip_weight_max=None, "
                   "*, SymInt num_sparsecores_per_device) -> (",
                   in_place ? "" : results, ")");
}

}  // namespace

STABLE_TORCH_LIBRARY(torch_sparsegrad, library) {
  const auto define = [&](const std::string& schema) { library.def(schema.c_str()); };

  // segment.cpp
  for (const std::string name :
       {"sparse_segment_sum", "sparse_segment_mean", "sparse_segment_sqrt_n"}) {
    define(name +
           "(Tensor data, Tensor indices, Tensor segment_ids, SymInt? num_segments=None, "
           "bool sparse_gradient=False) -> Tensor");
    define(name +
           "_grad(Tensor grad, Tensor indices, Tensor segment_ids, SymInt output_dim0) -> Tensor");
    define(name +
           "_grad_v2(Tensor grad, Tensor indices, Tensor segment_ids, SymInt dense_output_dim0) "
           "-> (Tensor output, Tensor sorted_unique_indices)");
  }

  // plan.cpp and lookup.cpp
  const std::string hashed =
      "Tensor(a!)[] matrices, Tensor(b!)[] indexes, int[] places, bool[] admits, "
      "Tensor(c!)[] states, float[] starts";
  define(
      "_make_plan(Tensor like, int[] fields, str[] names, int[] widths, int num_inputs, "
      "int num_columns) -> Tensor");
  define(  // even an empty list costs time, so the lists for hash tables are optional
      "_look_up(Tensor plan, Tensor?[] arrays, bool keeps_bags, Tensor(a!)[] matrices, "
      "Tensor(b!)[]? indexes=None, int[]? places=None, bool[]? admits=None, "
      "Tensor(c!)[]? states=None, float[]? starts=None) -> (Tensor[] outputs, Tensor? resolved)");
  define(
      "_resolved_grad(Tensor grad, Tensor resolved, int part, bool dense, bool keep_precision) "
      "-> (Tensor values, Tensor? rows)");
  define(
      "_resolved_weights_grad(Tensor grad, Tensor[] matrices, Tensor resolved, int output) "
      "-> Tensor");

  // embedding_bag.cpp
  const std::string bags =
      "Tensor ids, Tensor? offsets=None, Tensor? weights=None, str mode='mean', "
      "bool include_last_offset=False, SymInt? padding_idx=None";
  define("embedding_bag(Tensor table, " + bags + ", bool sparse_gradient=False) -> Tensor");
  define(
      "embedding(Tensor table, Tensor ids, SymInt? padding_idx=None, bool sparse_gradient=False) "
      "-> Tensor");
  define("_copy_each(Tensor[] tensors) -> Tensor[]");
  define("embedding_bag_grad(Tensor grad, SymInt num_rows, " + bags +
         ", bool keep_precision=False) -> (Tensor values, Tensor rows)");
  define("_embedding_bag_dense_grad(Tensor grad, SymInt num_rows, " + bags + ") -> Tensor");
  define("_embedding_bag_weights_grad(Tensor grad, Tensor table, " + bags + ") -> Tensor");
  define(
      "embedding_bag_collection(Tensor[] tables, int[] feature_tables, Tensor[] ids, "
      "Tensor?[] offsets, Tensor?[] weights, str[] modes, bool[] include_last_offset, "
      "SymInt[] padding_idx, bool[] sparse_gradient) -> Tensor[]");

  // stack.cpp
  const std::string input = "Tensor ids, Tensor? offsets, Tensor? weights";
  define("embedding_stack(Tensor[] tables, str[] layouts, " + input +
         ", bool[] sparse_gradient) -> Tensor");
  define("_unstack(Tensor grad, SymInt num_rows, " + input +
         ", str layout) -> (Tensor grad, Tensor ids, Tensor offsets, Tensor gains)");
  define(
      "_embedding_stack_weights_grad(Tensor grad, Tensor[] tables, str[] layouts, Tensor ids, "
      "Tensor? offsets, Tensor weights) -> Tensor");
  define(
      "join_features(Tensor[] ids, Tensor?[] offsets, bool[] include_last_offset, str[] names) -> "
      "(Tensor ids, Tensor offsets)");

  // compact.cpp and stored_table.cpp
  const std::string stored =
      "Tensor[] rows, Tensor[] coarse, Tensor[] fine, SymInt[] num_embeddings, Tensor[] like, "
      "str[] formats, ";
  define("stored_embedding_bags(" + stored +
         "int[] feature_tables, Tensor[] ids, Tensor?[] offsets, Tensor?[] weights, str[] modes, "
         "bool[] include_last_offset, SymInt[] padding_idx) -> Tensor[]");
  define("stored_embedding_stack(" + stored + "str[] layouts, " + input + ") -> Tensor");
  define(
      "_look_up_stored(Tensor plan, Tensor[] tensors, int[] numbers, Tensor ids, Tensor? offsets) "
      "-> Tensor");
  define("_quantize_rows(Tensor rows, Tensor? ids, str format) -> Tensor");
  define(
      "compact_embedding_stack(Tensor[] rows, Tensor[] coarse, Tensor[] fine, SymInt[] "
      "num_embeddings, str[] layouts, " +
      input + ") -> Tensor");
  define("compact_embedding_bag(Tensor rows, Tensor coarse, Tensor fine, SymInt num_embeddings, " +
         bags + ") -> Tensor");
  define(
      "compact_embedding_bag_collection(Tensor[] rows, Tensor[] coarse, Tensor[] fine, SymInt[] "
      "num_embeddings, int[] feature_tables, Tensor[] ids, Tensor?[] offsets, Tensor?[] weights, "
      "str[] modes, bool[] include_last_offset, SymInt[] padding_idx) -> Tensor[]");

  // features.cpp
  define("fingerprint(Tensor values, Tensor? row_splits=None) -> Tensor");
  define(
      "hash_bucket(Tensor values, Tensor? row_splits, SymInt num_bins, str? mask_value=None, "
      "int[]? salt=None) -> Tensor");
  define(
      "cross(Tensor[] values, Tensor?[] row_splits, SymInt num_bins, int hash_key) -> (Tensor "
      "values, Tensor row_splits)");
  define(
      "to_number(Tensor values, Tensor row_splits, str decimal='.', float? empty=None) -> Tensor");

  // encoder.cpp
  define(
      "encode(str plan, Tensor[] fitted, Tensor[] values, Tensor?[] row_splits, int[] positions, "
      "int cells_a_row, bool omits_even_splits=False) -> (Tensor ids, Tensor splits, "
      "Tensor weights)");

  // hash_index.cpp
  define("find_rows(Tensor slots, Tensor keys, int? padding_key=None) -> Tensor");
  define(
      "find_keys(Tensor[] indexes, int[] feature_indexes, Tensor ids, Tensor? offsets) -> Tensor");
  define("_key_owners(Tensor keys, int lines, int num_shards) -> Tensor");
  define("_list_keys(Tensor index) -> (Tensor keys, Tensor last_seen)");
  define("_replace_keys_(Tensor(a!) index, Tensor keys, Tensor rows, Tensor last_seen) -> ()");

  // key_requests.cpp
  define(
      "_number_keys(Tensor[] indexes, int[] feature_indexes, int first_table, int num_shards, "
      "Tensor ids, Tensor? offsets) -> (Tensor ids, Tensor requests, Tensor sizes)");
  define("_list_requests_(" + hashed +
         ", Tensor(r!) requests, Tensor[] numbers, bool may_repeat, int[] feature_tables, "
         "Tensor sizes, int copies) -> (Tensor[] requests, Tensor report)");
  define(
      "_survey_tables(Tensor[] indexes, int[] max_rows, Tensor reports, Tensor[] requests) -> "
      "(int[] disputed, int[] read, int[] tight, int absent)");
  define("_resolve_requests_(" + hashed +
         ", Tensor[] requests, int[] read, int[] first_keys, int[] quotas, ScalarType key_type, "
         "bool is_trial) -> (Tensor[] keys, Tensor[] new_keys)");

  // checksums.cpp
  define("_row_checksums(Tensor table, Tensor? ids, int first_id, int id_step) -> Tensor");

  // slices.cpp
  define("gather(Tensor params, Tensor indices, bool sparse_gradient=False) -> Tensor");
  define("densify(Tensor indices, Tensor values, SymInt num_rows) -> Tensor");
  define(
      "coalesce(Tensor indices, Tensor values, SymInt? num_rows=None) "
      "-> (Tensor values, Tensor indices)");
  define("_check_indices(Tensor indices, SymInt? num_rows) -> ()");

  // update.cpp
  define(
      "_update_(str rule, Tensor(a!)[] params, Tensor(b!)[] slots, float[] settings, "
      "int[] counters, Tensor[] grads, Tensor?[] arrays, int[] layouts, "
      "Tensor(c!)?[] trained_rows, bool check_only) -> ()");

  // ragged.cpp and ragged_layout.cpp
  define("ragged_reduce(Tensor values, Tensor row_splits, str reduction) -> Tensor");
  define(
      "ragged_expand(Tensor rows, Tensor row_splits, SymInt num_values, bool average=False) "
      "-> Tensor");
  define("_ragged_max_grad(Tensor grad, Tensor values, Tensor row_splits) -> Tensor");
  define("ragged_softmax(Tensor values, Tensor row_splits) -> Tensor");
  define("_ragged_softmax_grad(Tensor grad, Tensor output, Tensor row_splits) -> Tensor");
  define(
      "ragged_to_padded(Tensor values, Tensor row_splits, SymInt? length=None, "
      "Tensor? padding_value=None) -> Tensor");
  define("ragged_from_padded(Tensor padded, Tensor row_splits, SymInt? num_values=None) -> Tensor");
  define("ragged_row_splits(Tensor value_rowids, SymInt? num_rows=None) -> Tensor");
  define(
      "ragged_take_rows(Tensor row_splits, SymInt num_values, Tensor index) "
      "-> (Tensor row_splits, Tensor positions)");
  define("ragged_cumsum(Tensor values, Tensor row_splits, bool reverse=False) -> Tensor");
  define("ragged_flip(Tensor values, Tensor row_splits) -> Tensor");
  define("ragged_index(Tensor row_splits, SymInt num_values, SymInt index) -> Tensor");
  define(
      "ragged_mask(Tensor values, Tensor row_splits, Tensor mask) -> (Tensor values, Tensor "
      "row_splits)");
  define("_ragged_unmask(Tensor values, Tensor mask) -> Tensor");
  define(
      "ragged_fit(Tensor values, Tensor row_splits, SymInt? length, Tensor? padding_value, bool "
      "at_start, bool truncate) -> Tensor");
  define(
      "_ragged_unfit(Tensor padded, Tensor row_splits, SymInt num_values, bool at_start) -> "
      "Tensor");
  define("_check_row_splits(Tensor row_splits, SymInt num_values) -> ()");
  define("_common_row_splits(Tensor first, Tensor second) -> Tensor");

  // variant.cpp
  define(
      "ragged_tensor_to_variant(Tensor flat_values, Tensor[] nested_row_splits) "
      "-> (Tensor[] part_values, Tensor[] part_splits)");
  define(
      "ragged_tensor_from_variant(Tensor[] part_values, Tensor[] part_splits, bool stack=False) "
      "-> (Tensor flat_values, Tensor[] nested_row_splits)");
  define(
      "ragged_tensor_to_variant_gradient(Tensor?[] encoded_ragged_grad, Tensor row_splits, "
      "SymInt[] dense_values_shape, ScalarType dtype) -> Tensor");

  // csr.cpp
  const std::string csr =
      "Tensor row_pointers, Tensor sorted_sample_ids, Tensor sorted_token_ids, "
      "Tensor sorted_gains, ";
  const std::string minibatches = "SymInt num_minibatches_per_physical_sparse_core, ";
  define("sparse_dense_matmul_with_csr_input(" + csr + "Tensor embedding_table, " + minibatches +
         "SymInt input_size, *, SymInt num_sparsecores_per_device) -> Tensor");
  define("_csr_to_bags(" + csr + minibatches +
         "SymInt input_size, SymInt table_rows, SymInt num_replicas, "
         "SymInt num_sparsecores_per_device) -> (Tensor ids, Tensor offsets, Tensor weights)");

  // csr_update.cpp
  for (const tsg::CsrUpdateOp& op : tsg::kCsrUpdateOps) {
    for (const bool in_place : {false, true}) {
      define(csr_update_schema(op, in_place, csr, minibatches));
    }
  }
  define(
      "_csr_update_rows_(str rule, Tensor activation_gradients, Tensor? rows, "
      "Tensor learning_rate, Tensor(a!) embedding_table, Tensor(b!)[] states, float[] settings, "
      "str table_name, float? clip_weight_min, float? clip_weight_max) -> ()");

  // convert_to_csr.cpp
  define(
      "convert_to_csr(Tensor[] ids, Tensor[] offsets, Tensor?[] weights, int[] feature_tables, "
      "SymInt[] table_rows, str[] combiners, SymInt num_replicas, "
      "SymInt num_sparsecores_per_device, int[] bucket_cuts) -> (Tensor row_pointers, "
      "Tensor sorted_sample_ids, Tensor sorted_token_ids, Tensor sorted_gains)");

  // route.cpp and route_stack.cpp
  const std::string routed =
      "int rank) -> (Tensor route, Tensor[] keys, Tensor[] lengths, Tensor[] answers, int[] sizes)";
  define(
      "_route_features(Tensor like, int[] table_rows, Tensor?[] arrays, int[] layouts, "
      "bool may_pool, int num_shards, " +
      routed);
  define(
      "_route_stack(Tensor[] likes, int[] num_rows, Tensor plan, Tensor[] ids, Tensor? offsets, "
      "Tensor? weights, bool[] may_pool, int[] num_shards, int[] ranks) -> (Tensor[] routes, "
      "Tensor[] keys, Tensor[] lengths, Tensor[] answers, int[] sizes)");
  define("_route_csr(Tensor like, " + csr + minibatches +
         "int input_size, int table_rows, int num_sparsecores_per_device, int num_replicas, " +
         routed);
  define("_pool_answers(Tensor[] routes, Tensor[] answers) -> Tensor");
  define(
      "_sum_queries(Tensor route, Tensor grad, float scale) -> (Tensor[] sums, Tensor "
      "may_overflow)");
  define("_drop_unused_keys(Tensor route, Tensor[] keys, Tensor used) -> Tensor[]");
  define("_routed_weights_grad(Tensor route, Tensor grad, Tensor answers) -> Tensor");

  // sharding.cpp
  define(
      "_answer_queries_(Tensor[] shards, int[] first_keys, Tensor keys, Tensor? lengths, "
      "Tensor(a!)? out=None) -> Tensor?");
  define("_resolve_queries(Tensor like, int num_rows, Tensor[] keys, Tensor?[] lengths) -> Tensor");
  define("_sample_digest(Tensor shard, int first_row, int count, int step) -> Tensor");
  define("_normal_rows_(Tensor(a!) shard, int seed, SymInt first_row, SymInt row_step) -> ()");
}
