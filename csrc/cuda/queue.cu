#include <algorithm>
#include <deque>
#include <stdexcept>
#include <utility>

#include "cuda/queue.h"
#include "device/device.h"

namespace tsg {
namespace {

using Items = std::vector<std::shared_ptr<void>>;

struct Step {
  StartStep start;
  Items items;
};

using Steps = std::deque<Step>;

thread_local Steps* running_job = nullptr;

// Gives a variable another value for the length of a scope.
template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(&variable), old_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { *variable_ = old_; }

 private:
  T* variable_;
  T old_;
};

void submit_step(const Context& context, Step step) {
  if (running_job != nullptr) {
    running_job->push_back(std::move(step));
  } else {
    step.start(context, step.items);
  }
}

// Pops and merges the jobs' next steps of one kind. The job with the most steps left chooses the
// kind, so that a job with fewer steps waits until it can share a launch.
Step take_next(std::vector<Steps>& jobs) {
  const Steps& longest = *std::ranges::max_element(jobs, {}, &Steps::size);
  Step merged{longest.empty() ? nullptr : longest.front().start, {}};
  for (Steps& steps : jobs) {
    if (!steps.empty() && steps.front().start == merged.start) {
      std::ranges::move(steps.front().items, std::back_inserter(merged.items));
      steps.pop_front();
    }
  }
  return merged;
}

void start_each(const Context& /*context*/, StepItems items) {
  for (const auto& item : items) {
    (*static_cast<std::function<void()>*>(item.get()))();
  }
}

}  // namespace

void submit(const Context& context, StartStep start, std::shared_ptr<void> item) {
  submit_step(context, {start, {std::move(item)}});
}

void submit_alone(const Context& context, std::function<void()> work) {
  submit(context, start_each, std::make_shared<std::function<void()>>(std::move(work)));
}

cudaStream_t stream_of(const Context& context) {
  if (running_job != nullptr) {
    throw std::logic_error("a job used the stream itself, ahead of its own kernels");
  }
  return static_cast<cudaStream_t>(context.stream());
}

void for_each_part(const Context& context, int64_t count, const std::function<void(int64_t)>& job) {
  if (count <= 1) {
    return count == 1 ? job(0) : void();
  }
  Items memory;
  std::vector<Steps> jobs(count);
  {
    const Override keeping(context.keeper, context.keeper != nullptr ? context.keeper : &memory);
    for (int64_t i = 0; i < count; ++i) {
      const Override recording(running_job, &jobs[i]);
      job(i);
    }
  }
  for (Step step = take_next(jobs); step.start != nullptr; step = take_next(jobs)) {
    submit_step(context, std::move(step));
  }
}

void for_each_job(const Context& context, int64_t count,
                  const std::function<int64_t(int64_t)>& /*work*/,
                  const std::function<void(int64_t)>& job) {
  for_each_part(context, count, job);
}

}  // namespace tsg
