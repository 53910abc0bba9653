// The arguments that describe a stack: its layouts, and its input.
//
// A layout is text, so that it is a constant to every compiler and exporter, and costs nothing for
// each feature to pass. Exported models hold it, so it is frozen. docs/ops.md has its form.
#pragma once

#include "device/checks.h"
#include "lookup/stack.h"
#include "ops/call.h"

namespace tsg {

using SharedLayout = std::shared_ptr<const StackLayout>;

// Checks that the layout is sound, and fits a matrix of this size.
SharedLayout read_layout(Name name, const std::string& text, int64_t rows,
                         std::optional<int64_t> width = std::nullopt);

// The layouts agree on the input, and write each column of the output once.
void require_whole_output(const std::vector<SharedLayout>& layouts);

struct StackArguments {
  const Tensor& ids;  // [ids] with offsets, or [batch, features] without
  const OptionalTensor& offsets;
  const OptionalTensor& weights;  // shaped like ids

  // Checks all but the ids' values. Given `fault`, a GPU records bad offsets there and does not
  // wait. `checks` may come to own the result's memory.
  StackInput read(Call& call, const StackLayout& layout, DType dtype, Checks& checks,
                  Fault* fault = nullptr) const;

  // For an input that a lookup has checked and copied.
  StackInput read_shapes(Call& call, const StackLayout& layout, DType dtype) const;

  StackInput input_of(const Bags& bags, const StackLayout& layout) const;
};

// `grad` is the gradient of the whole output.
void require_output_shape(const Matrix& grad, const StackLayout& layout, const StackInput& input);

}  // namespace tsg
