// Each of the two libraries has a state of its own, and so a namespace of its own for these ops.
#include "ops/deferred_errors.h"

#include <atomic>
#include <map>
#include <mutex>

#include "device/device.h"
#include "device/faults.h"
#include "ops/register.h"

namespace tsg {
namespace {

constexpr int64_t kStatusWords = divide_up(sizeof(Fault), sizeof(int64_t));

std::atomic<bool> deferring{false};
std::mutex mutex;

// Each device's fault record. The records are never freed, as a CUDA graph may hold their
// addresses.
std::map<int32_t, Tensor>& statuses() {
  static auto* const all = new std::map<int32_t, Tensor>;
  return *all;
}

void defer(bool on) {
  deferring = on && waits_to_read();
}

void prepare_status(const Tensor& like) {
  const Call call("like", like);
  call.status();
}

std::vector<Tensor> list_statuses() {
  const std::scoped_lock lock(mutex);
  std::vector<Tensor> all;
  for (const auto& [device, status] : statuses()) {
    all.push_back(status);
  }
  return all;
}

// Throws the error in `copy`, the host's copy of a record that holds a fault.
void raise_fault(const Tensor& copy) {
  require_type("copy", copy, ScalarType::Long);
  require_shape("copy", copy, {kStatusWords});
  require(copy.is_cpu() && copy.is_contiguous(), "copy must be contiguous, and on the CPU");
  static_cast<const Fault*>(copy.const_data_ptr())->first.raise();
}

bool is_last_refusal(const std::string& message) {
  return message == boxing::last_refusal;
}

template <class Library>
void define_ops(Library& library) {
  library.def("defer(bool on) -> ()");
  library.def("prepare_status(Tensor like) -> ()");
  library.def("statuses() -> Tensor[]");
  library.def("raise_fault(Tensor copy) -> ()");
  library.def("is_last_refusal(str message) -> bool");
}

template <class Library>
void implement_ops(Library& library) {
  implement<defer>(library, "defer");
  implement<prepare_status>(library, "prepare_status", "deferred_errors");
  implement<list_statuses>(library, "statuses");
  implement<raise_fault>(library, "raise_fault", "");
  implement<is_last_refusal>(library, "is_last_refusal");
}

}  // namespace

Fault* deferred_status(const Call& call, int32_t device) {
  if (!deferring) {
    return nullptr;
  }
  const std::scoped_lock lock(mutex);
  auto found = statuses().find(device);
  if (found == statuses().end()) {
    const Tensor status = call.empty({kStatusWords}, ScalarType::Long);
    zero_bytes(call, status.mutable_data_ptr(), sizeof(Fault));
    // Other streams must see the zeros. The wait also fails in a capture, which would replay them.
    read_value(call, static_cast<const int64_t*>(status.const_data_ptr()));
    found = statuses().emplace(device, status).first;
  }
  return static_cast<Fault*>(found->second.mutable_data_ptr());
}

TSG_DEVICE_SERVICES(define_ops, implement_ops)

}  // namespace tsg
