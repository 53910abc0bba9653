// FTRL-proximal, as TensorFlow defines it, and its group penalty. docs/ftrl.md has the formulas.
// Every comparison is written so that a NaN passes through it.
#pragma once

#include <limits>

#include "core/rule.h"

namespace tsg::ftrl {

// Bounds how far a stored weight may lie from the formula's result through rounding alone.
template <class S>
struct Tolerance {
  S relative;
  S absolute;

  explicit Tolerance(DType dtype) {
    with_float_type(dtype, [&]<class T>() {
      if constexpr (std::is_same_v<T, Sum<T>>) {
        relative = 2 * S(std::numeric_limits<T>::epsilon());
        absolute = std::numeric_limits<S>::min();
      } else {
        relative = S(std::ldexp(1.0, -T::kFractionBits));
        absolute = S(std::ldexp(1.0, T::kMinExponent - T::kFractionBits));
      }
    });
  }

  TSG_HOST_DEVICE S around(S weight) const { return relative * std::fabs(weight) + absolute; }
};

// The square root is a variant of its own because a loop that may call pow does not vectorise.
template <class S, bool kSquareRoot>
struct Formula {
  static constexpr std::array kSlots{
      Slot{"accumulator", Per::kElement, "initial_accumulator_value"}, Slot{"linear"}};
  // The weight is rebuilt from the state at each step, so rounding errors do not add up.
  static constexpr bool kStochasticRounding = false;

  S exponent, shrinkage, gradient_factor, power_factor, threshold, group_threshold, floor;
  Clip<S> clip;
  Tolerance<S> tolerance;

  explicit Formula(const Settings& settings)
      : exponent(S(-settings["lr_power"])),
        shrinkage(S(2 * settings["l2_shrinkage"])),
        clip(settings),
        tolerance(settings.dtype) {
    const double lr = settings["lr"];
    const bool multiply = settings["multiply_linear_by_lr"] != 0;
    require(multiply || 1 / lr <= std::numeric_limits<S>::max() / 2, settings.callers_name("lr"),
            " is ", lr, ", but FTRL divides by it unless ",
            settings.callers_name("multiply_linear_by_lr"),
            " is set; set it, or use a larger learning rate");
    // The two modes differ only in which side of the equation carries the learning rate.
    const double on_gradient = multiply ? lr : 1;
    const double on_power = multiply ? 1 : 1 / lr;
    gradient_factor = S(on_gradient);
    power_factor = S(on_power);
    threshold = S(settings["l1"] * on_gradient);
    group_threshold = S(settings["l21"] * std::sqrt(double(settings.width)) * on_gradient);
    floor = S(settings["beta"] * on_power + 2 * settings["l2"] * on_gradient);
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell) const {
    const S denominator = advance(cell, power(cell.state[0]));
    rebuild_weight(cell, numerator(cell.state[1]), denominator);
  }

  // Adds the gradient to the state. Returns the new weight's denominator.
  TSG_HOST_DEVICE S advance(Cell<S>& cell, S old_power) const {
    cell.state[0] += cell.gradient * cell.gradient;
    const S new_power = power(cell.state[0]);
    cell.state[1] += gradient_factor * (cell.gradient + shrinkage * cell.weight) -
                     power_factor * (new_power - old_power) * cell.weight;
    return denominator_at(new_power);
  }

  TSG_HOST_DEVICE S numerator(S linear) const {
    return clamp(linear, -threshold, threshold) - linear;
  }

  TSG_HOST_DEVICE S weight_from(S above, S below) const {
    return clip(below == 0 ? S{0} : above / below);
  }

  TSG_HOST_DEVICE void rebuild_weight(Cell<S>& cell, S above, S below) const {
    // The product is NaN for an infinite linear term, which a clip limit would otherwise hide.
    cell.weight = weight_from(above, below) + cell.state[1] * S{0};
  }

  TSG_HOST_DEVICE S power(S accumulator) const {
    if constexpr (kSquareRoot) {
      return std::sqrt(accumulator);
    } else {
      return std::pow(accumulator, exponent);
    }
  }

  TSG_HOST_DEVICE S denominator_at(S its_power) const { return power_factor * its_power + floor; }

  TSG_HOST_DEVICE S linear_that_gives(S weight, S denominator) const {
    return -weight * denominator - (weight == 0 ? S{0} : std::copysign(threshold, weight));
  }

  // Returns the fraction of a row's numerators that the l21 penalty keeps, given the sum of their
  // squares.
  TSG_HOST_DEVICE S share_kept(S squares) const {
    const S norm = std::sqrt(squares);
    return norm <= group_threshold ? S{0} : 1 - group_threshold / norm;
  }
};

// FTRL for warm starts. If the stored weight is not the one that the state gives, `linear` is first
// set to reproduce it. The test compares numerators to save a division, which is only valid with a
// positive denominator and no clipping.
template <class S, bool kSquareRoot>
struct AdoptingFormula : Formula<S, kSquareRoot> {
  explicit AdoptingFormula(const Formula<S, kSquareRoot>& plain) : Formula<S, kSquareRoot>(plain) {}

  TSG_HOST_DEVICE void update(Cell<S>& cell) const {
    S& linear = cell.state[1];
    const S old_power = this->power(cell.state[0]);
    const S below = this->denominator_at(old_power);
    const S error = std::fabs(cell.weight * below - this->numerator(linear));
    const bool is_foreign = error > below * this->tolerance.around(cell.weight);
    linear = is_foreign ? this->linear_that_gives(cell.weight, below) : linear;
    const S denominator = this->advance(cell, old_power);
    this->rebuild_weight(cell, this->numerator(linear), denominator);
  }
};

// With l21, a row's numerators shrink together, and vanish if their norm is below a threshold.
template <class S, bool kSquareRoot>
struct GroupFormula : Formula<S, kSquareRoot> {
  explicit GroupFormula(const Settings& settings) : Formula<S, kSquareRoot>(settings) {}

  TSG_HOST_DEVICE S measure(Cell<S> cell) const {
    this->advance(cell, this->power(cell.state[0]));
    return this->numerator(cell.state[1]) * this->numerator(cell.state[1]);
  }

  TSG_HOST_DEVICE S settle(S squares, S (& /*state*/)[kMaxSlots]) const {
    return this->share_kept(squares);
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell, S kept) const {
    const S denominator = this->advance(cell, this->power(cell.state[0]));
    this->rebuild_weight(cell, kept * this->numerator(cell.state[1]), denominator);
  }
};

}  // namespace tsg::ftrl
