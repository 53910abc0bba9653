// What a compiled model asks of its inputs. Its own code checks none of it, and would read out of
// bounds.
#pragma once

#include "serving/named_tensors.h"

namespace tsg {

// torch_sparsegrad/serving/_signature.py writes these, and packages hold them.
class Signature {
 public:
  explicit Signature(const NamedTensors& package);

  // Returns them as the compiled code takes them: contiguous, and int32 widened where it has int64.
  Tensors check(const Tensors& inputs) const;

  char byte = 0;

 private:
  // A condition is a formula in postfix order. Each step has one of these and a number.
  enum Step : uint8_t {
    kNumber,
    kSize,  // the number counts through the dimensions of all inputs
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
  Texts conditions_;  // in words
  std::vector<std::vector<int64_t>> formulas_;
};

}  // namespace tsg
