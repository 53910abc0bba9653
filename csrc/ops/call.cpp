#include "ops/call.h"

#include <torch/csrc/stable/c/shim.h>

#include "core/limits.h"
#include "ops/host_memory.h"

namespace tsg {
namespace {

DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Double:
      return DType::kFloat64;
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    default:
      return DType::kOther;
  }
}

struct Axis {
  int64_t size = 1;
  int64_t stride = 1;
  bool evenly_spaced = true;
};

// Dimensions [first, last) as one.
Axis merge_dimensions(const Tensor& tensor, int64_t first, int64_t last) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  Axis axis;
  for (int64_t dim = last - 1; dim >= first; --dim) {
    if (sizes[dim] == 1) {
      continue;
    }
    if (axis.size == 1) {
      axis.stride = strides[dim];
    } else {
      axis.evenly_spaced &= uint64_t(strides[dim]) == uint64_t(axis.stride) * axis.size;
    }
    require(!__builtin_mul_overflow(axis.size, sizes[dim], &axis.size) && axis.size <= kMaxRows,
            "the shape ", ShapeOf{tensor}, " is past the limit of ", kMaxRows, " rows or columns");
  }
  return axis;
}

void require_rank_at_least(Name name, const Tensor& tensor, int64_t dims) {
  require(tensor.dim() >= dims, name, " must have at least ", dims, " dimension(s), but has shape ",
          ShapeOf{tensor});
}

}  // namespace

std::string describe(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) {
    text += (i == 0 ? "" : ", ") + std::to_string(shape[i]);
  }
  return text + "]";
}

std::ostream& operator<<(std::ostream& out, const ShapeOf& shape) {
  return out << describe(shape_of(shape.tensor));
}

std::ostream& operator<<(std::ostream& out, const TypeName& name) {
  static constexpr std::pair<ScalarType, const char*> kNames[] = {
      {ScalarType::Float, "float32"},
      {ScalarType::Double, "float64"},
      {ScalarType::Half, "float16"},
      {ScalarType::BFloat16, "bfloat16"},
      {ScalarType::Long, "int64"},
      {ScalarType::Int, "int32"},
      {ScalarType::Short, "int16"},
      {ScalarType::Char, "int8"},
      {ScalarType::Byte, "uint8"},
      {ScalarType::Bool, "bool"},
      {ScalarType::ComplexFloat, "complex64"},
      {ScalarType::ComplexDouble, "complex128"}};
  for (const auto& [type, text] : kNames) {
    if (type == name.type) {
      return out << text;
    }
  }
  return out << torch::headeronly::toString(name.type);
}

Shape shape_of(const Tensor& tensor) {
  return with_leading({}, tensor, 0);
}

Shape with_leading(Shape leading, const Tensor& tensor, int64_t replaced) {
  const auto sizes = tensor.sizes();
  leading.insert(leading.end(), sizes.begin() + replaced, sizes.end());
  return leading;
}

void require_dims(Name name, const Tensor& tensor, int64_t dims) {
  require(tensor.dim() == dims, name, " must have ", dims, " dimension(s), but has shape ",
          ShapeOf{tensor});
}

void require_shape(Name name, const Tensor& tensor, const Shape& shape) {
  if (!tensor.sizes().equals(shape)) {
    fail(name, " has shape ", ShapeOf{tensor}, ", but must have shape ", describe(shape));
  }
}

void require_type(Name name, const Tensor& tensor, ScalarType type) {
  const ScalarType actual = tensor.scalar_type();
  require(actual == type, name, " is ", TypeName{actual}, ", but must be ", TypeName{type});
}

void require_count(Name name, int64_t value, int64_t limit) {
  require(value >= 0 && value <= limit, name, " is ", value, ", but must be in [0, ", limit, "]");
}

void require_length(Name name, size_t length, size_t expected) {
  require(length == expected, name, " has ", length, " entries, but must have ", expected);
}

void require_float(Name name, const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  require(dtype_of(type) != DType::kOther, name, " is ", TypeName{type},
          ", but must be float32, float64, float16 or bfloat16");
}

void require_storage(Name name, const Tensor& tensor) {
  if (tensor.numel() == 0) {
    return;
  }
  // Sharded wrappers free a tensor's storage and leave its shape.
  int64_t last = tensor.storage_offset();
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    last += (sizes[dim] - 1) * strides[dim];
  }
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const auto element_bytes = static_cast<int64_t>(tensor.element_size());
  require(last < bytes / element_bytes, name, " has shape ", ShapeOf{tensor},
          ", but its storage holds only ", bytes, " bytes");
  require(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % element_bytes == 0, name,
          " is not aligned to its ", element_bytes, "-byte elements; pass a clone");
}

bool is_integer(ScalarType type) {
  return type == ScalarType::Long || type == ScalarType::Int || type == ScalarType::Short ||
         type == ScalarType::Char || type == ScalarType::Byte || type == ScalarType::UInt16 ||
         type == ScalarType::UInt32 || type == ScalarType::UInt64;
}

ScalarType sum_type(ScalarType type) {
  return type == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

std::optional<Matrix> view_as_matrix(const Tensor& tensor, int64_t row_dims) {
  const auto rows = merge_dimensions(tensor, 0, row_dims);
  const auto columns = merge_dimensions(tensor, row_dims, tensor.dim());
  const bool is_empty = tensor.numel() == 0;  // its strides mean nothing, and its data may be null
  if (!is_empty && !(rows.evenly_spaced && columns.evenly_spaced)) {
    return std::nullopt;
  }
  // Asking for a mutable pointer would copy a copy-on-write tensor; see ops/writes.h for writers.
  return Matrix{const_cast<void*>(tensor.const_data_ptr()),
                dtype_of(tensor.scalar_type()),
                static_cast<int64_t>(tensor.element_size()),
                rows.size,
                columns.size,
                is_empty ? 0 : rows.stride,
                is_empty ? 1 : columns.stride};
}

Matrix new_rows(const Tensor& tensor, int64_t row_dims) {
  return view_as_matrix(tensor, row_dims).value();
}

Indices new_indices(const Tensor& tensor) {
  void* data = const_cast<void*>(tensor.const_data_ptr());
  return tensor.scalar_type() == ScalarType::Long
             ? Indices(static_cast<int64_t*>(data), tensor.numel())
             : Indices(static_cast<int32_t*>(data), tensor.numel());
}

void copy_into(const Tensor& target, const Tensor& source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(target.get(), source.get(), /*non_blocking=*/0));
}

Call::Call(Name name, const Tensor& tensor) : first_name_(name) {
  require(tensor.defined(), name, " is None, but must be a tensor");
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type_));
  device_index_ = tensor.get_device_index();
  is_cpu_ = tensor.is_cpu();
#ifdef USE_CUDA
  require(tensor.is_cuda(), name, " is on the CPU, but another argument is on a CUDA device");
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
  return tensor.is_contiguous() ? tensor : copies_.emplace_back(copy(tensor, tensor.scalar_type()));
}

Indices Call::indices(Name name, const Tensor& tensor) {
  require(tensor.defined(), name, " is None, but must be a tensor");
  const ScalarType type = tensor.scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int, name, " is ", TypeName{type},
          ", but must be int32 or int64");
  require(tensor.numel() <= kMaxIds, name, " has ", tensor.numel(),
          " elements, which is past the limit of ", kMaxIds, " for one call");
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
  return copies_.emplace_back(copy(tensor, type)).const_data_ptr();
}

Tensor Call::empty(const Shape& shape, ScalarType type) const {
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
  const bool hopeless = is_cpu_ && !is_empty && exceeds_host_memory(bytes);
  AtenTensorHandle handle = nullptr;
  if (hopeless ||
      aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), type_code,
                               device_type_, device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(join("out of memory: a ", TypeName{type}, " tensor of shape ",
                                  describe(shape), " needs ", bytes, " bytes"));
  }
  Tensor tensor(handle);
  if (is_cpu_ && !is_empty) {
    advise_huge_pages(tensor.mutable_data_ptr(), bytes);
  }
  return tensor;
}

Tensor Call::copy(const Tensor& tensor, ScalarType type) const {
  Tensor result = empty(shape_of(tensor), type);
  copy_into(result, tensor);
  return result;
}

std::shared_ptr<void> Call::allocate(int64_t count, int64_t element_bytes) const {
  constexpr int64_t kSmall = 1 << 14;  // below this, making a tensor costs more than using it
  if (is_cpu_ && count <= kSmall && element_bytes <= kSmall && count * element_bytes <= kSmall) {
    return std::shared_ptr<char[]>(new char[count * element_bytes]);
  }
  const Tensor bytes = empty({count, element_bytes}, ScalarType::Byte);
  return {bytes.mutable_data_ptr(), [bytes](void* /*data*/) {}};
}

int64_t Call::num_threads() const {
  uint32_t threads = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  return threads;
}

void Call::run_workers(int64_t count, const std::function<void()>& worker) const {
  const auto run = [](int64_t /*begin*/, int64_t /*end*/, void* function) {
    (*static_cast<const std::function<void()>*>(function))();
  };
  TORCH_ERROR_CODE_CHECK(
      torch_parallel_for(0, count, 1, run, const_cast<std::function<void()>*>(&worker)));
}

}  // namespace tsg
