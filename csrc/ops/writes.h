// The tensors that an in-place op writes. Threads own distinct rows, so none may share memory.
#pragma once

#include "ops/call.h"

namespace tsg {

class Writes {
 public:
  explicit Writes(Call& call) : call_(&call) {}

  // A view to write through. A scalar is one row.
  Matrix target(Name name, const Tensor& tensor);

  // A tensor that is read while the targets change.
  void input(Name name, const Tensor& tensor);

  // Throws if a target overlaps another tensor.
  void require_disjoint();

  // Copies back the targets whose strides no Matrix could describe.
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
