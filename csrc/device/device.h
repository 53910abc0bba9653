// Basic services that cpu/ and cuda/ each implement.
#pragma once

#include <vector>

#include "core/views.h"
#include "device/context.h"

namespace tsg {

// Whether reading the device's memory makes the host wait, as on a GPU.
bool waits_to_read();

void zero_bytes(const Context& context, void* data, int64_t bytes);

// On CUDA this waits for the stream. Every wait in the kernels goes through this function.
void copy_to_host(const Context& context, void* host, const void* device, int64_t bytes);

void copy_to_device(const Context& context, void* device, const void* host, int64_t bytes);

// Like `copy_to_device`, for a few bytes such as a description of tables. A CUDA graph can capture
// this copy.
void send_to_device(const Context& context, void* device, const void* host, int64_t bytes);

template <class T>
T read_value(const Context& context, const T* device) {
  T value{};
  copy_to_host(context, &value, device, sizeof(T));
  return value;
}

template <class T>
Scratch<T> zeroed(const Context& context, int64_t count) {
  auto memory = context.scratch<T>(count);
  zero_bytes(context, memory.get(), count * int64_t{sizeof(T)});
  return memory;
}

template <class T>
Scratch<T> upload(const Context& context, const std::vector<T>& values) {
  auto memory = context.scratch<T>(std::ssize(values));
  send_to_device(context, memory.get(), values.data(), std::ssize(values) * int64_t{sizeof(T)});
  return memory;
}

inline std::vector<int64_t> download(const Context& context, Indices values) {
  return values.typed([&]<class Id>(const Id* typed) {
    std::vector<Id> copy(values.size);
    copy_to_host(context, copy.data(), typed, values.size * int64_t{sizeof(Id)});
    return std::vector<int64_t>(copy.begin(), copy.end());
  });
}

// Replaces each value by the sum of those before it.
void exclusive_scan(const Context& context, int64_t* values, int64_t count);

// Runs independent jobs, such as one for each table. A CPU gives each small job one thread, and
// runs the large jobs one after another on all threads. `work` estimates the elements that a job
// touches.
//
// A GPU launches the jobs' kernels together, after the last job has returned. So a job must not
// read from the device, and the tensors that it uses must outlive the call.
void for_each_job(const Context& context, int64_t count,
                  const std::function<int64_t(int64_t)>& work,
                  const std::function<void(int64_t)>& job);

// Like `for_each_job`, but the jobs are called in order, on the calling thread.
void for_each_part(const Context& context, int64_t count, const std::function<void(int64_t)>& job);

}  // namespace tsg
