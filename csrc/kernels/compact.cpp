#include "kernels/compact.h"

#include "kernels/device.h"
#include "launch.h"

namespace tsg {
namespace {

// No branch: whether an id is present cannot be predicted.
TSG_HOST_DEVICE uint32_t position_below(uint64_t word, uint32_t bit) {
  const auto marks = static_cast<uint32_t>(word);
#ifdef __CUDA_ARCH__
  const uint32_t before = __popc(marks & ~(~0U << bit));
#else
  const uint32_t before = __builtin_popcount(marks & ~(~0U << bit));
#endif
  return (static_cast<uint32_t>(word >> 32) + before) & (0U - (marks >> bit & 1U));
}

template <class Id>
void locate_as(const Context& context, const CompactIndex& index, const Id* ids, int64_t count,
               int64_t padding_id, int32_t* positions, int64_t* fault) {
  constexpr int64_t kBlock = 1024;
  for_each_row(
      context, divide_up(count, kBlock), 4 * count, [=] TSG_HOST_DEVICE(int64_t block, Team team) {
        for (const int64_t j : team.share(block * kBlock, smaller(count, (block + 1) * kBlock))) {
          const auto id = static_cast<uint64_t>(ids[j]);
          if (id >= index.num_embeddings) {
            return atomic_max(fault, 1);
          }
          const uint64_t word = position_below(index.coarse[id / kIdsPerCoarseWord], id / 32 % 32);
          if (word >= index.fine_words) {
            return atomic_max(fault, 1);
          }
          const uint64_t row = position_below(index.fine[word], id % 32);
          if (row >= index.stored_rows) {
            return atomic_max(fault, 1);
          }
          positions[j] = static_cast<int32_t>(ids[j] == padding_id ? index.stored_rows : row);
        }
      });
}

}  // namespace

bool locate_rows(const Context& context, const CompactIndex& index, const Bags& bags,
                 int32_t* positions) {
  const auto fault = zeroed<int64_t>(context, 1);
  bags.ids.typed([&](const auto* ids) {
    locate_as(context, index, ids, bags.num_ids, bags.padding_id, positions, fault.get());
  });
  return read_value(context, fault.get()) == 0;
}

}  // namespace tsg
