// Lets Python hold a C++ object through an opaque handle. Python cannot change the object, so what
// was checked when the object was made needs no second check.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <mutex>
#include <unordered_map>

#include "ops/tensors.h"

namespace tsg {

// A handle is a CPU tensor of one byte that aliases the object's member `byte`, whose address
// identifies the object. The object lives as long as the tensor's storage.
template <class Object>
class Handles {
 public:
  static Tensor give(std::shared_ptr<Object> object) {
    const auto forget = [](void* byte) {
      std::shared_ptr<Object> last;  // freed after the lock is released
      const std::scoped_lock lock(all().mutex_);
      last = std::move(all().held_.extract(byte).mapped());
    };
    void* byte = &object->byte;
    {
      const std::scoped_lock lock(all().mutex_);
      all().held_.emplace(byte, std::move(object));
    }
    return torch::stable::from_blob(byte, {1}, {1}, {torch::headeronly::DeviceType::CPU},
                                    ScalarType::Byte, +forget);
  }

  static Object& find(Name name, const Tensor& handle) {
    require(handle.defined(), name, " is None, but must be a tensor");
    require_storage(name, handle);
    const std::scoped_lock lock(all().mutex_);
    const auto found = all().held_.find(handle.const_data_ptr());
    require(
        found != all().held_.end(), name,
        " is not a handle that an op has returned for it; pass the original tensor, not a copy");
    return *found->second;
  }

 private:
  static Handles& all() {
    static auto* handles = new Handles;  // never destroyed, as a handle may be freed at exit
    return *handles;
  }

  std::mutex mutex_;
  std::unordered_map<const void*, std::shared_ptr<Object>> held_;
};

}  // namespace tsg
