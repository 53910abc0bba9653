#include "serving/patch.h"

#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "ops/call.h"
#include "ops/host_memory.h"

namespace tsg {
namespace {

template <class... Arguments>
Tensor call_aten(const char* name, const Arguments&... arguments) {
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor host_empty(const Shape& shape, ScalarType type) {
  return torch::stable::empty(shape, type, std::nullopt,
                              torch::stable::Device(torch::headeronly::DeviceType::CPU));
}

Tensor as_tensor(const std::vector<int64_t>& values) {
  Tensor tensor = host_empty({std::ssize(values)}, ScalarType::Long);
  std::ranges::copy(values, static_cast<int64_t*>(tensor.mutable_data_ptr()));
  return tensor;
}

Tensor select_rows(const Tensor& tensor, const std::vector<int64_t>& rows) {
  return call_aten("aten::index_select", tensor, int64_t{0}, beside(tensor, as_tensor(rows)));
}

std::vector<int64_t> first_numbers(size_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

void copy_rows(const Tensor& target, const Tensor& values, const RowCopies& copies) {
  constexpr size_t kAhead = 16;
  const size_t count = copies.targets.size();
  if (count == 0 || target.numel() == 0) {
    return;
  }
  const int64_t bytes = target.numel() / target.size(0) * int64_t(target.element_size());
  auto* to = static_cast<char*>(target.mutable_data_ptr());
  const auto* from = static_cast<const char*>(values.const_data_ptr());
  for (size_t i = 0; i < count; ++i) {
    const size_t later = smaller(i + kAhead, count - 1);
    __builtin_prefetch(to + copies.targets[later] * bytes);
    __builtin_prefetch(from + copies.sources[later] * bytes);
    memcpy(to + copies.targets[i] * bytes, from + copies.sources[i] * bytes, bytes);
  }
}

// Throws now for whatever could make a later write to `target` fail.
void require_writable(const Tensor& target) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    require(target.numel() == 0 || target.size(dim) == 1 || target.stride(dim) != 0,
            "its elements share memory, as after expand; make it a clone");
  }
  target.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
}

}  // namespace

bool is_plain(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous();
}

Tensor on_host(const Tensor& tensor) {
  require_storage("a tensor", tensor);
  if (is_plain(tensor)) {
    return tensor;
  }
  Tensor copy = host_empty(shape_of(tensor), tensor.scalar_type());
  copy_into(copy, tensor);
  return copy;
}

Tensor host_zeros(const Shape& shape, ScalarType type) {
  const Tensor one = host_empty({1}, type);
  Shape strides(shape.size());
  int64_t elements = 1;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    strides[dim] = elements;
    elements *= shape[dim];
  }
  if (elements * int64_t(one.element_size()) < 1 << 16) {  // not worth a call to the system
    return torch::stable::new_zeros(one, shape);
  }
  return torch::stable::from_blob(map_zeros(elements * int64_t(one.element_size())), shape, strides,
                                  one.device(), type, &unmap_zeros);
}

Tensor beside(const Tensor& like, const Tensor& values) {
  return like.is_cpu() ? values : torch::stable::to(values, like.device());
}

Tensor lengthened(const Tensor& tensor, int64_t rows) {
  const Shape shape = with_leading({rows}, tensor);
  Tensor longer = tensor.is_cpu() ? host_zeros(shape, tensor.scalar_type())
                                  : torch::stable::new_zeros(tensor, shape);
  if (is_plain(tensor) && tensor.numel() > 0) {  // one thread, to leave the others to requests
    memcpy(longer.mutable_data_ptr(), tensor.const_data_ptr(),
           tensor.numel() * tensor.element_size());
  } else {
    copy_into(torch::stable::narrow(longer, 0, 0, tensor.size(0)), tensor);
  }
  return longer;
}

Patch::Patch(Tensor target, const Tensor& values)
    : target_(std::move(target)), values_(beside(target_, values)) {
  require_writable(target_);
}

Patch::Patch(Tensor target, const Tensor& values, RowCopies copies) : target_(std::move(target)) {
  require_writable(target_);
  if (is_plain(target_)) {
    values_ = values;
    copies_ = std::move(copies);
  } else {
    values_ = beside(target_, select_rows(values, copies.sources));
    positions_ = beside(target_, as_tensor(copies.targets));
  }
}

Patch Patch::of_words(const Tensor& target, const WordEdits& words) {
  RowCopies copies;
  std::vector<int64_t> values;
  for (const auto& [position, value] : words.edits) {
    copies.add(position, std::ssize(values));
    values.push_back(value);
  }
  return {target, as_tensor(values), std::move(copies)};
}

Patch Patch::of_moves(const Tensor& target, const RowCopies& moves) {
  const std::vector<int64_t> in_order = first_numbers(moves.sources.size());
  if (!is_plain(target)) {
    return {target, select_rows(target, moves.sources), {moves.targets, in_order}};
  }
  const Tensor values =
      host_empty(with_leading({std::ssize(in_order)}, target), target.scalar_type());
  copy_rows(values, target, {in_order, moves.sources});
  return {target, values, {moves.targets, in_order}};
}

void Patch::write() const {
  if (copies_) {
    copy_rows(target_, values_, *copies_);
  } else if (positions_) {
    call_aten("aten::index_copy_", target_, int64_t{0}, *positions_, values_);
  } else if (is_plain(target_) && target_.numel() > 0) {
    memcpy(target_.mutable_data_ptr(), values_.const_data_ptr(),
           target_.numel() * target_.element_size());
  } else {
    copy_into(target_, values_);
  }
}

}  // namespace tsg
