// Sharing work among threads.
#pragma once

#include "core/numbers.h"
#include "device/context.h"

namespace tsg {

// The work, in elements, below which waking another thread costs more than it saves.
inline constexpr int64_t kTaskWork = 1 << 15;

// Returns how many threads a kernel may use. Inside another kernel's task, that is 1.
int64_t available_threads(const Context& context);

// Returns how many tasks to cut `work` into. Several tasks per thread even out unequal costs.
inline int64_t count_tasks(const Context& context, int64_t work, int64_t tasks_per_thread = 16) {
  if (work < 2 * kTaskWork) {
    return 1;
  }
  const int64_t threads = available_threads(context);
  return threads == 1 ? 1 : smaller(work / kTaskWork, threads * tasks_per_thread);
}

// Where part `index` of `parts` equal parts of [0, count) begins.
inline int64_t part_begin(int64_t count, int64_t parts, int64_t index) {
  return count / parts * index + smaller(index, count % parts);
}

void run_tasks_in_parallel(const Context& context, int64_t count,
                           const std::function<void(int64_t, int64_t)>& task);

// Calls `task(index, thread)` for each index in [0, count), with `thread` below available_threads.
// A thread does its own run of the tasks, and then steals from the other threads. It therefore
// mostly meets the same rows in every pass and step, which matters where cores share no cache. A
// task's exception is rethrown in the caller.
template <class Task>
void run_tasks_on_threads(const Context& context, int64_t count, const Task& task) {
  if (count == 1) {
    task(0, 0);
  } else if (count > 1) {
    run_tasks_in_parallel(context, count, std::cref(task));
  }
}

template <class Task>
void run_tasks(const Context& context, int64_t count, const Task& task) {
  run_tasks_on_threads(context, count, [&](int64_t index, int64_t /*thread*/) { task(index); });
}

// Calls `body(begin, end, thread)` on ranges that together cover [0, count).
template <class Body>
void run_ranges_on_threads(const Context& context, int64_t count, int64_t work, const Body& body) {
  const int64_t tasks = smaller(count, count_tasks(context, work));
  run_tasks_on_threads(context, tasks, [&](int64_t task, int64_t thread) {
    body(part_begin(count, tasks, task), part_begin(count, tasks, task + 1), thread);
  });
}

template <class Body>
void run_ranges(const Context& context, int64_t count, int64_t work, const Body& body) {
  run_ranges_on_threads(context, count, work,
                        [&](int64_t begin, int64_t end, int64_t /*thread*/) { body(begin, end); });
}

}  // namespace tsg
