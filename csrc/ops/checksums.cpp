// The op that checksums a table's rows. ChangeTracker compares the results to find changed rows.
#include "index/checksums.h"

#include "ops/register.h"

namespace tsg {
namespace {

Tensor checksums(const Tensor& table, const OptionalTensor& ids, int64_t first_id,
                 int64_t id_step) {
  Call call("table", table);
  const Matrix rows = call.float_rows("table", table);
  require_dims("table", table, 2);
  const Indices listed = ids ? call.indices("ids", *ids) : Indices();
  if (ids) {
    require_shape("ids", *ids, {rows.rows});
  }
  Tensor out = call.empty({rows.rows}, ScalarType::Long);
  row_checksums(call, rows, {listed, first_id, id_step},
                static_cast<int64_t*>(out.mutable_data_ptr()));
  return out;
}

}  // namespace

TSG_KERNELS(library) {
  implement<checksums>(library, "_row_checksums");
}

}  // namespace tsg
