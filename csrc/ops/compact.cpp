// The pooled lookup in a table that keeps only its non-zero rows.
#include "kernels/compact.h"

#include "ops/bag_arguments.h"
#include "ops/compact_arguments.h"
#include "ops/register.h"

namespace tsg {
namespace {

Tensor compact_embedding_bag(const Tensor& rows, const Tensor& coarse, const Tensor& fine,
                             int64_t num_embeddings, const Tensor& ids,
                             const OptionalTensor& offsets, const OptionalTensor& weights,
                             const std::string& mode, bool include_last_offset,
                             std::optional<int64_t> padding) {
  Call call("rows", rows);
  Checks checks(call);
  const Matrix source = call.float_rows("rows", rows);
  require_dims("rows", rows, 2);
  require_count("padding_idx", padding.value_or(0), INT64_MAX);
  const BagArguments arguments{
      ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding};
  const Bags& bags = arguments.read_but_trust_ids(call, checks, num_embeddings, source.dtype);
  const CompactIndex index = read_compact_index(call, coarse, fine, num_embeddings, source);
  checks.run();
  Tensor out = call.empty({bags.num_bags, source.width}, rows.scalar_type());
  if (!pool_compact(call, index, source, bags, new_rows(out))) {
    checks.in_range("ids", bags.ids, num_embeddings, "the table's rows");
    checks.run();
    fail_damaged(index);
  }
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<compact_embedding_bag>(library, "compact_embedding_bag");
}

}  // namespace tsg
