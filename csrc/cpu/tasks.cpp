#include "cpu/tasks.h"

#include <atomic>
#include <exception>
#include <vector>

namespace tsg {
namespace {

thread_local bool inside_task = false;

// The tasks that remain of one thread's share. Each Share has a cache line to itself.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

int64_t available_threads(const Context& context) {
  return inside_task ? 1 : context.num_threads();
}

void run_tasks_in_parallel(const Context& context, int64_t count,
                           const std::function<void(int64_t, int64_t)>& task) {
  const int64_t workers = smaller(count, available_threads(context));
  if (workers == 1) {
    for (int64_t i = 0; i < count; ++i) {
      task(i, 0);
    }
    return;
  }
  std::vector<Share> shares(workers);
  for (int64_t i = 0; i < workers; ++i) {
    shares[i].next = part_begin(count, workers, i);
    shares[i].end = part_begin(count, workers, i + 1);
  }
  std::atomic<bool> failed{false};
  std::exception_ptr error;  // torch's thread pool would lose the message
  const auto worker = [&](int64_t own) {
    inside_task = true;
    try {
      for (int64_t turn = 0; turn < workers; ++turn) {
        Share& share = shares[(own + turn) % workers];
        for (int64_t i = share.next++; i < share.end; i = share.next++) {
          task(i, own);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) {
        error = std::current_exception();
      }
    }
    inside_task = false;
  };
  context.run_workers(workers, std::cref(worker));
  if (error) {
    std::rethrow_exception(error);
  }
}

}  // namespace tsg
