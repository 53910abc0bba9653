#include "index/compact.h"

#include "index/linear_model.h"
#include "launch.h"
#include "lookup/products.h"

namespace tsg {
namespace {

// Writes each id's stored row. A padding id gets `stored_rows`. An id that cannot be located gets
// row 0, and sets `*missed`.
void locate_all(const Context& context, const CompactIndex& index, const Bags& bags,
                int32_t* positions, int64_t* missed) {
  for_each(context, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t id = bags.ids[j];
    const bool is_padding = id == bags.padding_id && id != kNoPadding;
    const int64_t row = is_padding ? int64_t(index.stored_rows) : locate(index, id);
    if (row == kNoRow) {
      atomic_max(missed, 1);
    }
    positions[j] = static_cast<int32_t>(row == kNoRow ? 0 : row);
  });
}

}  // namespace

void pool_compact(const Context& context, const CompactIndex& index, const Matrix& rows, Bags bags,
                  const Matrix& out, int64_t* missed, Indices targets) {
  if (rows.dtype == DType::kFloat32 && rows.width == 1 && rows.row_stride == 1 &&
      bags.weights == nullptr && bags.padding_id == kNoPadding && !targets.present()) {
    return sum_linear_model(context, index, rows.row<float>(0), bags, out.row<float>(0), missed);
  }
  const auto positions = context.scratch<int32_t>(bags.num_ids);
  locate_all(context, index, bags, positions.get(), missed);
  bags.ids = Indices(positions.get(), bags.num_ids);
  bags.padding_id = bags.padding_id == kNoPadding && rows.rows > 0 ? kNoPadding : rows.rows;
  Lookup(context, rows, bags, targets).write(out);
}

}  // namespace tsg
