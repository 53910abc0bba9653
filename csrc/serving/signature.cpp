#include "serving/signature.h"

#include "ops/call.h"

namespace tsg {

Signature::Signature(const NamedTensors& package)
    : names_(package.texts("inputs")), conditions_(package.texts("conditions")) {
  for (size_t i = 0; i < names_.size(); ++i) {
    examples_.push_back(package[join("input/", i)]);
  }
  for (size_t i = 0; i < conditions_.size(); ++i) {
    formulas_.push_back(package.numbers(join("condition/", i)));
  }
}

int64_t Signature::combine(int64_t step, int64_t left, int64_t right) {
  int64_t result = 0;
  switch (step) {
    case kAdd:
    case kMultiply:
      require(!(step == kAdd ? __builtin_add_overflow(left, right, &result)
                             : __builtin_mul_overflow(left, right, &result)),
              "the inputs are too large; use a smaller batch");
      return result;
    case kFloorDivide:
    case kModulo:
      require(right > 0,
              "an input is empty along a dimension that the model divides by; pass inputs that are "
              "not empty");
      result = left % right + (left % right < 0 ? right : 0);
      return step == kModulo ? result : (left - result) / right;
    case kMinimum:
      return smaller(left, right);
    case kMaximum:
      return larger(left, right);
    default:
      return (step == kEqual ? left == right : left < right) ? 1 : 0;
  }
}

bool Signature::holds(const std::vector<int64_t>& formula, const Shape& sizes) {
  std::vector<int64_t> stack;
  for (size_t i = 0; i + 1 < formula.size(); i += 2) {
    if (formula[i] == kNumber || formula[i] == kSize) {
      stack.push_back(formula[i] == kNumber ? formula[i + 1] : sizes.at(formula[i + 1]));
    } else {
      int64_t& left = stack.at(stack.size() - 2);
      left = combine(formula[i], left, stack.back());
      stack.pop_back();
    }
  }
  return stack.at(0) != 0;
}

Tensors Signature::check(const Tensors& inputs) const {
  require(inputs.size() == names_.size(), "the model takes ", names_.size(), " tensor(s), but got ",
          inputs.size());
  Tensors checked;
  Shape sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Name name(names_[i].c_str());
    const Tensor& input = inputs[i];
    require(input.defined() && input.is_cpu(), name, " must be a tensor on the CPU");
    const ScalarType type = examples_[i].scalar_type();
    if (type != ScalarType::Long || input.scalar_type() != ScalarType::Int) {
      require_type(name, input, type);
    }
    require_dims(name, input, examples_[i].dim());
    require_storage(name, input);
    const bool fits = input.scalar_type() == type && input.is_contiguous();
    checked.push_back(fits ? input : Call(name, input).copy(input, type));
    sizes.insert(sizes.end(), input.sizes().begin(), input.sizes().end());
  }
  for (size_t i = 0; i < formulas_.size(); ++i) {
    if (!holds(formulas_[i], sizes)) {
      std::string shapes;
      for (size_t k = 0; k < inputs.size(); ++k) {
        shapes += join(k == 0 ? "" : ", ", names_[k], " has shape ", ShapeOf{inputs[k]});
      }
      fail(shapes, ", but the model needs ", conditions_[i]);
    }
  }
  return checked;
}

}  // namespace tsg
