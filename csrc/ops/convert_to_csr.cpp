// Packs the features of stacked tables into TensorFlow's SparseCore layout.
#include "csr/csr_encode.h"
#include "ops/bag_arguments.h"
#include "ops/register.h"

namespace tsg {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> convert_to_csr(
    const std::vector<Tensor>& ids, const std::vector<Tensor>& offsets,
    const std::vector<OptionalTensor>& weights, const std::vector<int64_t>& feature_tables,
    const std::vector<int64_t>& table_rows, const std::vector<std::string>& combiners,
    int64_t replicas, int64_t cores, const std::vector<int64_t>& cuts) {
  require_features(feature_tables, table_rows.size(), ids.size(), offsets.size(), weights.size());
  require_length("combiners", combiners.size(), table_rows.size());
  for (const int64_t rows : table_rows) {
    require_count("num_embeddings", rows, kMaxRows);
  }
  for (int64_t i = 0; i < std::ssize(cuts); ++i) {
    require(cuts[i] > (i == 0 ? 0 : cuts[i - 1]) && cuts[i] < kCsrBuckets, Name("bucket_cuts", i),
            " = ", cuts[i], ", but the cuts must ascend within [1, ", kCsrBuckets, ")");
  }
  const Topology topology(replicas, cores, std::ssize(cuts) + 1);
  Call call("ids", ids[0]);
  Checks checks(call);
  std::vector<CsrFeature> features;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t table = feature_tables[i];
    const OptionalTensor feature_offsets = offsets[i];
    const BagArguments arguments{ids[i],
                                 feature_offsets,
                                 weights[i],
                                 parse_mode("combiner", combiners[table]),
                                 /*include_last_offset=*/true,
                                 std::nullopt,
                                 ids.size() == 1 ? -1 : i};
    features.push_back({arguments.read(call, checks, table_rows[table], DType::kFloat32), table});
  }
  checks.run();

  const CsrEncoder encoder(call, topology, table_rows, cuts, features);
  const int64_t num_pointers = std::ssize(encoder.row_pointers());
  const Tensor pointers = call.empty({num_pointers}, ScalarType::Int);
  const Tensor samples = call.empty({encoder.length()}, ScalarType::Int);
  const Tensor tokens = call.empty({encoder.length()}, ScalarType::Int);
  const Tensor gains = call.empty({encoder.length()}, ScalarType::Float);
  copy_to_device(call, pointers.mutable_data_ptr(), encoder.row_pointers().data(),
                 num_pointers * int64_t{sizeof(int32_t)});
  encoder.write(samples.mutable_data_ptr<int32_t>(), tokens.mutable_data_ptr<int32_t>(),
                gains.mutable_data_ptr<float>());
  return {pointers, samples, tokens, gains};
}

}  // namespace

TSG_KERNELS(library) {
  implement<convert_to_csr>(library, "convert_to_csr");
}

}  // namespace tsg
