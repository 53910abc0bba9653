#include "ops/call.h"

#include <torch/csrc/stable/c/shim.h>

#include "core/limits.h"
#include "ops/deferred_errors.h"
#include "ops/host_memory.h"

namespace tsg {

Call::Call(Name name, const Tensor& tensor) : first_name_(name) {
  require(tensor.defined(), name, " is None, but must be a tensor");
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type_));
  device_index_ = tensor.get_device_index();
  is_cpu_ = tensor.is_cpu();
#ifdef USE_CUDA
  require(tensor.is_cuda(), name,
          " is on the CPU, but another argument is on a CUDA device; move them to one device");
  guard_.emplace(device_index_);
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index_, &stream_));
#endif
  require_usable(name, tensor);
}

void Call::require_usable(Name name, const Tensor& tensor) const {
  require(tensor.defined(), name, " is None, but must be a tensor");
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  const auto device = [](int32_t index) { return index < 0 ? "cpu" : join("cuda:", index); };
  if (type != device_type_ || (!is_cpu_ && tensor.get_device_index() != device_index_)) {
    fail(name, " is on ", device(tensor.get_device_index()), ", but ", first_name_, " is on ",
         device(device_index_));
  }
  require_storage(name, tensor);
}

Tensor Call::contiguous(Name name, const Tensor& tensor) {
  require_usable(name, tensor);
  return tensor.is_contiguous() ? tensor : converted(tensor, tensor.scalar_type());
}

Indices Call::indices(Name name, const Tensor& tensor) {
  require(tensor.defined(), name, " is None, but must be a tensor");
  const ScalarType type = tensor.scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int, name, " is ", TypeName{type},
          ", but must be int32 or int64");
  require(tensor.numel() <= kMaxIds, name, " has ", tensor.numel(),
          " elements, which is past the limit of ", kMaxIds, " for one call; use smaller batches");
  return new_indices(contiguous(name, tensor));
}

Indices Call::index_vector(Name name, const Tensor& tensor) {
  const Indices values = indices(name, tensor);
  require_dims(name, tensor, 1);
  return values;
}

Matrix Call::table(Name name, const Tensor& tensor) {
  require_usable(name, tensor);
  require_rank_at_least(name, tensor, 1);
  const auto view = view_as_matrix(tensor);
  return view && view->element_bytes <= 8 ? *view : rows(name, tensor);
}

Matrix Call::rows(Name name, const Tensor& tensor, int64_t row_dims) {
  require_usable(name, tensor);
  require_rank_at_least(name, tensor, row_dims);
  require(tensor.element_size() <= 8, name, " is ", TypeName{tensor.scalar_type()},
          ", but its elements must have at most 8 bytes");
  const auto view = view_as_matrix(tensor, row_dims);
  return view && view->column_stride == 1 ? *view : new_rows(contiguous(name, tensor), row_dims);
}

Matrix Call::float_rows(Name name, const Tensor& tensor, int64_t row_dims) {
  const Matrix matrix = rows(name, tensor, row_dims);
  require_float(name, tensor);
  return matrix;
}

const void* Call::gains(Name name, const Tensor& tensor, DType dtype) {
  require_usable(name, tensor);
  require_float(name, tensor);
  const ScalarType type = dtype == DType::kFloat64 ? ScalarType::Double : ScalarType::Float;
  if (tensor.scalar_type() == type) {
    return contiguous(name, tensor).const_data_ptr();
  }
  return converted(tensor, type).const_data_ptr();
}

Tensor Call::empty(const Shape& shape, ScalarType type, bool on_host) const {
  const bool is_cpu = is_cpu_ || on_host;
  const auto type_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  Shape strides(shape.size());
  int64_t elements = 1;
  bool overflows = false;
  bool is_empty = false;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    strides[dim] = elements;
    overflows |= __builtin_mul_overflow(elements, larger<int64_t>(shape[dim], 1), &elements);
    is_empty |= shape[dim] == 0;
  }
  int64_t bytes = 0;
  overflows |= __builtin_mul_overflow(elements, aoti_torch_dtype_element_size(type_code), &bytes);
  if (overflows) {
    fail("the size of a tensor of shape ", describe(shape), " overflows 64 bits");
  }
  // The system may grant host memory that it does not have, and kill the process when it is used.
  const bool hopeless = is_cpu && !is_empty && exceeds_host_memory(bytes);
  AtenTensorHandle handle = nullptr;
  if (hopeless ||
      aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), type_code,
                               on_host ? aoti_torch_device_type_cpu() : device_type_,
                               on_host ? -1 : device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(join(is_cpu ? kHostIsFull : kDeviceIsFull, " A ", TypeName{type},
                                  " tensor of shape ", describe(shape), " needs ", bytes,
                                  " bytes"));
  }
  Tensor tensor(handle);
  if (is_cpu && !is_empty) {
    advise_huge_pages(tensor.mutable_data_ptr(), bytes);
  }
  return tensor;
}

Tensor Call::copy(const Tensor& tensor, ScalarType type) const {
  Tensor result = empty(shape_of(tensor), type);
  copy_into(result, tensor);
  return result;
}

Tensor Call::converted(const Tensor& tensor, ScalarType type) {
  return copies_.emplace_back(copy(tensor, type));
}

std::shared_ptr<void> Call::obtain(int64_t count, int64_t element_bytes) const {
  constexpr int64_t kSmall = 1 << 14;  // below this, making a tensor costs more than using it
  if (is_cpu_ && count <= kSmall && element_bytes <= kSmall && count * element_bytes <= kSmall) {
    return std::shared_ptr<char[]>(new char[count * element_bytes]);
  }
  const Tensor bytes = empty({count, element_bytes}, ScalarType::Byte);
  return {bytes.mutable_data_ptr(), [bytes](void* /*data*/) {}};
}

Fault* Call::status() const {
  return deferred_status(*this, device_index_);
}

int64_t Call::num_threads() const {
  uint32_t threads = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  return threads;
}

void Call::run_workers(int64_t count, const std::function<void(int64_t)>& worker) const {
  const auto run = [](int64_t begin, int64_t /*end*/, void* function) {
    (*static_cast<const std::function<void(int64_t)>*>(function))(begin);
  };
  TORCH_ERROR_CODE_CHECK(
      torch_parallel_for(0, count, 1, run, const_cast<std::function<void(int64_t)>*>(&worker)));
}

}  // namespace tsg
