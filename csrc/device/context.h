// What a kernel needs from its caller: memory, threads and a stream.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace tsg {

struct Fault;

// Uninitialised memory on the call's device, freed with its last owner.
template <class T>
using Scratch = std::shared_ptr<T[]>;

class Context {
 public:
  Context() = default;
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  template <class T>
  Scratch<T> scratch(int64_t count) const {
    return std::static_pointer_cast<T[]>(allocate(count, sizeof(T)));
  }

  // Returns uninitialised memory on the call's device. On a CPU, any thread may allocate.
  std::shared_ptr<void> allocate(int64_t count, int64_t element_bytes) const {
    auto memory = obtain(count, element_bytes);
    if (keeper != nullptr) {
      keeper->push_back(memory);
    }
    return memory;
  }

  virtual int64_t num_threads() const = 0;

  // Calls `worker(thread_number)` on up to `count` threads, and on at least one.
  virtual void run_workers(int64_t count, const std::function<void(int64_t)>& worker) const = 0;

  // The CUDA stream.
  virtual void* stream() const = 0;

  // The device's record of the first fault, inside tsg.deferred_errors on a GPU, and otherwise
  // null.
  virtual Fault* status() const { return nullptr; }

  // While set, this list also owns every new allocation. A GPU starts a job's kernels after the job
  // has returned, so the job's scratch memory must outlive the job.
  mutable std::vector<std::shared_ptr<void>>* keeper = nullptr;

 private:
  virtual std::shared_ptr<void> obtain(int64_t count, int64_t element_bytes) const = 0;
};

}  // namespace tsg
