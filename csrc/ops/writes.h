// Tracks the tensors that an in-place op writes. Threads write distinct rows with no locks, so a
// written tensor must not share memory with itself or with another argument.
#pragma once

#include "ops/call.h"

namespace tsg {

class Writes {
 public:
  explicit Writes(Call& call) : call_(&call) {}

  // Registers a tensor that will be written, and returns a view to write through. A scalar counts
  // as one row.
  Matrix target(Name name, const Tensor& tensor);

  // Registers a tensor that is read while the targets are written.
  void input(Name name, const Tensor& tensor);

  // Throws if a target overlaps another tensor.
  void require_disjoint();

  // A target whose strides no Matrix can describe is written through a copy. This copies each such
  // target back.
  void finish() const;

 private:
  // Runs of `run` bytes that start `period` bytes apart, within [begin, end).
  struct Region {
    Name name;
    bool written;
    uintptr_t begin;
    uintptr_t end;
    uintptr_t period;
    uintptr_t run;
  };

  void add_region(Name name, const Tensor& tensor, bool written);

  Call* call_;
  std::vector<Region> regions_;
  std::vector<std::pair<Tensor, Tensor>> staged_;
};

}  // namespace tsg
