#include "ops/tensors.h"

#include <torch/csrc/stable/c/shim.h>

#include "core/limits.h"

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

// Merges the dimensions [first, last) into one axis.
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

void require_rank_at_least(Name name, const Tensor& tensor, int64_t dims) {
  require(tensor.dim() >= dims, name, " must have at least ", dims, " dimension(s), but has shape ",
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

void require_shards(int64_t shards) {
  require(shards >= 1 && shards <= kMaxShards, "num_shards is ", shards, ", but must be in [1, ",
          kMaxShards, "]");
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
  // Sharding wrappers such as FSDP free a tensor's storage but keep its shape.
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
          ", but its storage holds only ", bytes,
          " bytes; if a sharding wrapper has freed it, gather it first");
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

}  // namespace tsg
