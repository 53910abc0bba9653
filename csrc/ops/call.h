// One call of an op: turns tensors into checked views, and lends kernels torch's memory, threads
// and stream. The ops/ folder is compiled once for each device, and is the only user of torch.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "core/error.h"
#include "core/views.h"
#include "kernels/context.h"

namespace tsg {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

// For messages. A tensor prints as its shape.
struct ShapeOf {
  const Tensor& tensor;
};
struct TypeName {
  ScalarType type;
};
std::ostream& operator<<(std::ostream& out, const ShapeOf& shape);
std::ostream& operator<<(std::ostream& out, const TypeName& name);
std::string describe(const Shape& shape);

Shape shape_of(const Tensor& tensor);

// The tensor's shape, with its first `replaced` dimensions exchanged for `leading`.
Shape with_leading(Shape leading, const Tensor& tensor, int64_t replaced = 1);

void require_dims(Name name, const Tensor& tensor, int64_t dims);
void require_shape(Name name, const Tensor& tensor, const Shape& shape);
void require_type(Name name, const Tensor& tensor, ScalarType type);
void require_count(Name name, int64_t value, int64_t limit);  // in [0, limit]
void require_length(Name name, size_t length, size_t expected);
void require_float(Name name, const Tensor& tensor);
void require_storage(Name name, const Tensor& tensor);

bool is_integer(ScalarType type);
ScalarType sum_type(ScalarType type);

// The tensor in place, if its first `row_dims` dimensions have one stride, and so have the rest.
std::optional<Matrix> view_as_matrix(const Tensor& tensor, int64_t row_dims = 1);

class Call final : public Context {
 public:
  // Runs on the device of `tensor`, which every other argument must share.
  Call(Name name, const Tensor& tensor);

  // Each of these checks an argument, and copies it only if its strides ask for that.
  Indices indices(Name name, const Tensor& tensor);  // of any shape
  Indices index_vector(Name name, const Tensor& tensor);
  Matrix table(Name name, const Tensor& tensor);                       // any column stride
  Matrix rows(Name name, const Tensor& tensor, int64_t row_dims = 1);  // contiguous rows
  Matrix float_rows(Name name, const Tensor& tensor, int64_t row_dims = 1);
  const void* gains(Name name, const Tensor& tensor, DType dtype);  // in the sum type of `dtype`
  Tensor contiguous(Name name, const Tensor& tensor);

  void require_usable(Name name, const Tensor& tensor) const;

  Tensor empty(const Shape& shape, ScalarType type) const;
  Tensor copy(const Tensor& tensor, ScalarType type) const;

  std::shared_ptr<void> allocate(int64_t count, int64_t element_bytes) const override;
  int64_t num_threads() const override;
  void run_workers(int64_t count, const std::function<void()>& worker) const override;
  void* stream() const override { return stream_; }

 private:
  Name first_name_;
  int32_t device_type_ = 0;
  int32_t device_index_ = 0;
  bool is_cpu_ = true;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  void* stream_ = nullptr;
  std::vector<Tensor> copies_;
};

// Views of tensors that Call::empty made.
Matrix new_rows(const Tensor& tensor, int64_t row_dims = 1);
Indices new_indices(const Tensor& tensor);

void copy_into(const Tensor& target, const Tensor& source);

}  // namespace tsg
