#include "device/device.h"

#include <numeric>
#include <vector>

#include "cpu/tasks.h"

namespace tsg {

bool waits_to_read() {
  return false;
}

void zero_bytes(const Context& context, void* data, int64_t bytes) {
  run_ranges(context, bytes, bytes / 16, [&](int64_t begin, int64_t end) {
    memset(static_cast<char*>(data) + begin, 0, end - begin);
  });
}

void copy_to_host(const Context& /*context*/, void* host, const void* device, int64_t bytes) {
  if (bytes > 0) {
    memcpy(host, device, bytes);
  }
}

void copy_to_device(const Context& context, void* device, const void* host, int64_t bytes) {
  copy_to_host(context, device, host, bytes);
}

void send_to_device(const Context& context, void* device, const void* host, int64_t bytes) {
  copy_to_host(context, device, host, bytes);
}

void exclusive_scan(const Context& context, int64_t* values, int64_t count) {
  const int64_t tasks = count_tasks(context, count, 1);
  const auto part = [&](int64_t task) { return values + part_begin(count, tasks, task); };
  std::vector<int64_t> starts(tasks);
  run_tasks(context, tasks - 1, [&](int64_t task) {
    starts[task + 1] = std::accumulate(part(task), part(task + 1), int64_t{0});
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  run_tasks(context, tasks, [&](int64_t task) {
    std::exclusive_scan(part(task), part(task + 1), part(task), starts[task]);
  });
}

void for_each_part(const Context& /*context*/, int64_t count,
                   const std::function<void(int64_t)>& job) {
  for (int64_t i = 0; i < count; ++i) {
    job(i);
  }
}

void for_each_job(const Context& context, int64_t count,
                  const std::function<int64_t(int64_t)>& work,
                  const std::function<void(int64_t)>& job) {
  if (count == 1) {
    job(0);
    return;
  }
  int64_t total = 0;
  for (int64_t i = 0; i < count; ++i) {
    total += work(i);
  }
  const int64_t fair_share = total / (2 * available_threads(context));
  std::vector<int64_t> small;
  int64_t small_work = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (work(i) > larger(fair_share, 2 * kTaskWork)) {
      job(i);
    } else {
      small.push_back(i);
      small_work += work(i);
    }
  }
  run_ranges(context, std::ssize(small), small_work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      job(small[i]);
    }
  });
}

}  // namespace tsg
