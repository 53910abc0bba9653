#include "ops/writes.h"

#include <algorithm>

namespace tsg {

void Writes::add_region(Name name, const Tensor& tensor, bool written) {
  if (tensor.numel() == 0) {
    return;
  }
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  std::vector<std::pair<int64_t, int64_t>> dimensions;  // stride, size
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1) {
      dimensions.emplace_back(strides[dim], sizes[dim]);
    }
  }
  std::ranges::sort(dimensions);
  uintptr_t extent = 1;
  uintptr_t run = 1;
  uintptr_t period = 0;
  for (const auto& [stride, size] : dimensions) {
    if (written && static_cast<uintptr_t>(stride) < extent) {
      fail(
          name,
          " is written in place, but its elements may share memory, so pass a clone. It has shape ",
          ShapeOf{tensor}, " and strides ", describe({strides.begin(), strides.end()}));
    }
    run = extent;
    period = stride;
    extent += stride * (size - 1);
  }
  const uintptr_t bytes = tensor.element_size();
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  regions_.push_back({name, written, begin, begin + extent * bytes, period * bytes, run * bytes});
}

Matrix Writes::target(Name name, const Tensor& tensor) {
  call_->require_usable(name, tensor);
  tensor.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  add_region(name, tensor, /*written=*/true);
  if (const auto view = view_as_matrix(tensor, smaller<int64_t>(tensor.dim(), 1))) {
    return *view;
  }
  return new_rows(staged_.emplace_back(tensor, call_->copy(tensor, tensor.scalar_type())).second);
}

void Writes::input(Name name, const Tensor& tensor) {
  add_region(name, tensor, /*written=*/false);
}

void Writes::require_disjoint() {
  std::ranges::sort(regions_, {}, &Region::begin);
  for (auto first = regions_.begin(); first != regions_.end(); ++first) {
    for (auto second = first + 1; second != regions_.end() && second->begin < first->end;
         ++second) {
      // Slices of one buffer may interleave, as the optimizers' slots do.
      const uintptr_t period = first->period;
      const uintptr_t phase = period == 0 ? 0 : (second->begin - first->begin) % period;
      const bool interleaved = (second->period == period || second->period == 0) &&
                               phase >= first->run && phase + second->run <= period;
      require(interleaved || !(first->written || second->written), first->name, " and ",
              second->name,
              " share memory, but one of them is written in place; pass a clone of one");
    }
  }
}

void Writes::finish() const {
  for (const auto& [tensor, copy] : staged_) {
    copy_into(tensor, copy);
  }
}

}  // namespace tsg
