#include "kernels/sharding.h"

#include "core/random.h"
#include "launch.h"

namespace tsg {
namespace {

template <class T>
void fill_normal_rows_as(const Context& context, const Matrix& shard, uint64_t seed,
                         uint64_t first_row, uint64_t row_step) {
  for_each_cell(context, shard.rows, shard.width, [=] TSG_HOST_DEVICE(int64_t row, Stride columns) {
    const uint64_t row_seed = scramble(scramble(seed) + first_row + row * row_step);
    for (const int64_t column : columns) {
      // Box and Muller's transform of two uniform numbers.
      const uint64_t bits = scramble(row_seed + column);
      const float radius = (static_cast<float>(bits >> 40) + 1) * 0x1p-24F;
      const float angle = static_cast<float>(bits & 0xffffff) * (6.2831853F * 0x1p-24F);
      shard.at<T>(row, column) = T(std::sqrt(-2 * std::log(radius)) * std::cos(angle));
    }
  });
}

}  // namespace

void keys_of_ids(const Context& context, const Bags& bags, const KeySpace& space, int64_t* keys) {
  for_each(context, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t id = bags.ids[j];
    const int64_t row = quotient(id, space.shards);
    const int64_t key = (id - row * space.shards) * space.shard_rows + space.first_row + row;
    keys[j] = id == bags.padding_id ? space.padding_key() : key;
  });
}

void group_of_each_position(const Context& context, const Bags& grouped, int32_t* out) {
  const auto* positions = static_cast<const int32_t*>(grouped.ids.data);
  for_each_row(context, grouped.num_bags, grouped.num_ids,
               [=] TSG_HOST_DEVICE(int64_t group, Team team) {
                 for (const int64_t j : team.share(grouped.begin(group), grouped.end(group))) {
                   out[positions[j]] = static_cast<int32_t>(group);
                 }
               });
}

void fill_normal_rows(const Context& context, const Matrix& shard, uint64_t seed,
                      uint64_t first_row, uint64_t row_step) {
  with_float_type(shard.dtype, [&]<class T>() {
    fill_normal_rows_as<T>(context, shard, seed, first_row, row_step);
  });
}

}  // namespace tsg
