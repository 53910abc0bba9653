// Cuts a pooling into tiles small enough for their sums to stay in the first-level cache.
#pragma once

#include "cpu/sum_bags.h"
#include "cpu/tasks.h"

namespace tsg {

inline constexpr int64_t kTileCells = 2048;

// Calls `body(first_bag, bags)` on runs of bags that cover the result. Each run is short enough for
// `tile_width` columns of its sums to fit in a tile. `bag_cost` is the time spent on a finished
// row, in units of the time to sum one entry. Threads own whole bags, so they need no atomics.
template <class Body>
void for_each_band(const Context& context, const Pooling& pooling, int64_t bag_cost,
                   int64_t tile_width, const Body& body) {
  const Bags& bags = pooling.bags;
  const int64_t width = pooling.source.width;
  if (width == 0 || bags.num_bags == 0) {
    return;
  }
  const auto cost_before = [&](int64_t bag) { return bags.begin(bag) + bag * bag_cost; };
  const int64_t cost = cost_before(bags.num_bags);
  const int64_t tasks = count_tasks(context, cost * row_work(width));
  const auto first_bag = [&](int64_t task) {
    const int64_t goal = part_begin(cost, tasks, task);
    return first_reaching(bags.num_bags, [&](int64_t bag) { return cost_before(bag) >= goal; });
  };
  const int64_t tile_bags = smaller(kMaxBlockBags, kTileCells / tile_width);
  run_tasks(context, tasks, [&](int64_t task) {
    const int64_t end = first_bag(task + 1);
    for (int64_t bag = first_bag(task); bag < end; bag += tile_bags) {
      body(bag, smaller(tile_bags, end - bag));
    }
  });
}

// Calls `body(block)` on blocks that cover the result, and fit in a tile each.
template <class Body>
void for_each_tile(const Context& context, const Pooling& pooling, const Body& body) {
  const int64_t width = pooling.source.width;
  const auto each_block = [&](int64_t first_bag, int64_t bags) {
    for (int64_t column = 0; column < width; column += kMaxColumns) {
      body(Block{first_bag, bags, column, smaller(kMaxColumns, width - column)});
    }
  };
  for_each_band(context, pooling, /*bag_cost=*/1, smaller(width, kMaxColumns), each_block);
}

}  // namespace tsg
