// Keeps some values of a vector, in their order, without waiting for a GPU to count them.
#pragma once

#include "device/device.h"

namespace tsg {

class Selection {
 public:
  Selection() = default;
  Selection(const Context& context, int64_t size);

  // Fill these with 1 for each value that stays and 0 for the others, and then call `number`.
  int64_t* marks() const { return before_.get(); }

  // Replaces each mark by the number of marks before it.
  void number();

  // The number of values that stay, on the device.
  const int64_t* count() const { return marks() + size_; }

  // An upper bound on `*count()` that the host knows. It is exact on a CPU, where reading is free.
  int64_t bound() const { return bound_; }

  // Returns the values that stay, and then zeros up to `bound`.
  Scratch<int64_t> take(const int64_t* values) const;

 private:
  const Context* context_ = nullptr;
  int64_t size_ = 0;
  int64_t bound_ = 0;
  Scratch<int64_t> before_;
};

}  // namespace tsg
