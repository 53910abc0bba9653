// Checks a compiled model's inputs against the conditions under which it was traced. The compiled
// code checks none of them, and would read out of bounds.
#pragma once

#include "serving/named_tensors.h"

namespace tsg {

// torch_sparsegrad/serving/_signature.py writes the entries that describe a signature, and packages
// store them.
class Signature {
 public:
  explicit Signature(const NamedTensors& package);

  // Checks the inputs, and returns them as the compiled code takes them: contiguous, and with int32
  // widened wherever the model takes int64.
  Tensors check(const Tensors& inputs) const;

  // The byte that a handle aliases. See ops/handles.h.
  char byte = 0;

 private:
  // A condition is a formula in postfix order. Each step is a pair of a Step and an operand.
  enum Step : uint8_t {
    kNumber,
    kSize,  // the operand indexes the sizes of all the inputs, laid end to end
    kAdd,
    kMultiply,
    kFloorDivide,
    kModulo,
    kMinimum,
    kMaximum,
    kEqual,
    kLess,
  };

  static int64_t combine(int64_t step, int64_t left, int64_t right);
  static bool holds(const std::vector<int64_t>& formula, const Shape& sizes);

  Texts names_;
  Tensors examples_;  // empty tensors with each input's type and rank
  Texts conditions_;  // each formula in words, for errors
  std::vector<std::vector<int64_t>> formulas_;
};

}  // namespace tsg
