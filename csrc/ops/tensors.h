// A tensor's shape, type and memory: describing them, checking them and viewing them.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "core/error.h"
#include "core/views.h"

namespace tsg {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;

// Streaming a ShapeOf or a TypeName into a message prints the shape or the dtype.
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
void require_rank_at_least(Name name, const Tensor& tensor, int64_t dims);
void require_shape(Name name, const Tensor& tensor, const Shape& shape);
void require_type(Name name, const Tensor& tensor, ScalarType type);
void require_count(Name name, int64_t value, int64_t limit);  // in [0, limit]
void require_shards(int64_t shards);
void require_length(Name name, size_t length, size_t expected);
void require_float(Name name, const Tensor& tensor);
void require_storage(Name name, const Tensor& tensor);

bool is_integer(ScalarType type);
ScalarType sum_type(ScalarType type);

// Views the tensor as a matrix without a copy, with its first `row_dims` dimensions as the rows.
// Returns nothing unless one stride describes those dimensions, and another the rest.
std::optional<Matrix> view_as_matrix(const Tensor& tensor, int64_t row_dims = 1);

// Unchecked views of contiguous tensors, such as those that Call::empty makes.
Matrix new_rows(const Tensor& tensor, int64_t row_dims = 1);
Indices new_indices(const Tensor& tensor);

void copy_into(const Tensor& target, const Tensor& source);

}  // namespace tsg
