#include "kernels/compact.h"

#include "kernels/device.h"
#include "kernels/products.h"
#include "launch.h"

namespace tsg {
namespace {

// No branch: whether an id is present cannot be predicted.
TSG_HOST_DEVICE uint32_t position_below(const CompactWord& word, uint64_t thing) {
  const uint32_t from_here = word.marks << (thing % 32);
#ifdef __CUDA_ARCH__
  const uint32_t remaining = __popc(from_here);
#else
  const uint32_t remaining = __builtin_popcount(from_here);
#endif
  return (word.end - remaining) & static_cast<uint32_t>(static_cast<int32_t>(from_here) >> 31);
}

constexpr int64_t kFault = -1;

TSG_HOST_DEVICE int64_t locate(const CompactIndex& index, int64_t signed_id) {
  const auto id = static_cast<uint64_t>(signed_id);
  if (id >= index.num_embeddings) {
    return kFault;
  }
  const uint64_t word = position_below(index.coarse[id / kIdsPerCoarseWord], id / 32);
  if (word >= index.fine_words) {
    return kFault;
  }
  const uint32_t row = position_below(index.fine[word], id);
  return row < index.stored_rows ? int64_t{row} : kFault;
}

// A padding id gets the position stored_rows.
void locate_all(const Context& context, const CompactIndex& index, const Bags& bags,
                int32_t* positions, int64_t* fault) {
  for_each(context, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t row = locate(index, bags.ids[j]);
    if (row == kFault) {
      atomic_max(fault, 1);
    }
    positions[j] = static_cast<int32_t>(bags.ids[j] == bags.padding_id ? index.stored_rows : row);
  });
}

// What L1 is mostly used for: a linear model. Finding a row costs more than adding its one value,
// so a pass of its own would double the time.
template <class Id>
void sum_linear_model(const Context& context, const CompactIndex& index, const float* weights,
                      const Bags& bags, const Id* ids, float* out, int64_t* fault) {
  for_each_row(
      context, bags.num_bags, 4 * bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
        float sum = 0;  // by one thread, in order, as the full table's is
        for (int64_t j = bags.begin(bag), end = team.leads() ? bags.end(bag) : j; j < end; ++j) {
          const int64_t row = locate(index, ids[j]);
          if (row == kFault) [[unlikely]] {
            atomic_max(fault, 1);
            break;
          }
          sum += weights[row];
        }
        if (team.leads()) {
          out[bag] = sum * bags.scale<float>(bag);
        }
      });
}

}  // namespace

bool pool_compact(const Context& context, const CompactIndex& index, const Matrix& rows, Bags bags,
                  const Matrix& out) {
  const auto fault = zeroed<int64_t>(context, 1);
  if (rows.dtype == DType::kFloat32 && rows.width == 1 && rows.row_stride == 1 &&
      bags.weights == nullptr && bags.padding_id == kNoPadding) {
    bags.ids.typed([&](const auto* ids) {
      sum_linear_model(context, index, rows.row<float>(0), bags, ids, out.row<float>(0),
                       fault.get());
    });
    return read_value(context, fault.get()) == 0;
  }
  const auto positions = context.scratch<int32_t>(bags.num_ids);
  locate_all(context, index, bags, positions.get(), fault.get());
  if (read_value(context, fault.get()) != 0) {
    return false;
  }
  bags.ids = Indices(positions.get(), bags.num_ids);
  bags.padding_id = bags.padding_id == kNoPadding ? kNoPadding : rows.rows;
  Lookup(context, rows, bags).write(out);
  return true;
}

}  // namespace tsg
