// The arguments that describe a stack: its layouts, and its input.
//
// An exported model has each layout as text, which is a constant to every compiler and exporter.
// That form is frozen, and docs/ops.md has it.
#pragma once

#include "device/checks.h"
#include "lookup/stack.h"
#include "ops/call.h"

namespace tsg {

using SharedLayout = std::shared_ptr<const StackLayout>;

// A StackFeature whose numbers have not been checked yet.
struct WideFeature {
  std::string name;
  int64_t position;
  int64_t column;
  int64_t first_row;
  int64_t rows;
  int64_t padding_id;
  Mode mode;
};

// Each of these two checks that the layout is sound.
SharedLayout make_layout(Name name, int64_t num_inputs, int64_t num_columns, int64_t width,
                         const std::vector<WideFeature>& features);
SharedLayout parse_layout(Name name, const std::string& text);

// Checks that it fits a matrix of this size. A lone table with holes has at most the matrix's rows,
// so that its layout outlasts a change of size.
SharedLayout fit_layout(Name name, SharedLayout layout, int64_t rows,
                        std::optional<int64_t> width = std::nullopt);

// The layouts agree on the input, and write each column of the output once.
void require_whole_output(const std::vector<SharedLayout>& layouts);

struct StackArguments {
  const Tensor& ids;  // [ids] with offsets, or [batch, features] without
  const OptionalTensor& offsets;
  const OptionalTensor& weights;  // shaped like ids

  // Checks all but the ids' values. Given `fault`, a GPU records bad offsets there and does not
  // wait. `checks` may come to own the result's memory.
  StackInput read(Call& call, int64_t features, DType dtype, Checks& checks,
                  Fault* fault = nullptr) const;
};

// `grad` is the gradient of the whole output.
void require_output_shape(const Matrix& grad, const StackLayout& layout, const StackInput& input);

}  // namespace tsg
