// Shares out entries that are too small for a team to take one at a time.
#pragma once

#include "device/context.h"
#include "launch.h"

namespace tsg {

// Calls `body(begin, end, team)` on runs of at most `kLongest` entries. On a GPU a run has one
// entry for each lane, because hiding memory latency takes many warps. `work` estimates the
// elements that all the runs touch.
template <int64_t kLongest, class Body>
void for_each_run(const Context& context, int64_t count, int64_t work, const Body& body) {
  constexpr int64_t kLength = Team::kSize == 1 || kLongest < Team::kSize ? kLongest : Team::kSize;
  for_each_row(context, divide_up(count, kLength), work,
               [=] TSG_HOST_DEVICE(int64_t run, Team team) {
                 body(run * kLength, smaller(count, (run + 1) * kLength), team);
               });
}

}  // namespace tsg
