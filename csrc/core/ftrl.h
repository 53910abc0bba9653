// FTRL-proximal for one element, as TensorFlow defines it. docs/ftrl.md has the formulas.
#pragma once

#include <cmath>

#include "core/numbers.h"

namespace tsg {

struct FtrlSettings {
  double lr = 0;
  double lr_power = -0.5;
  double l1 = 0;
  double l2 = 0;
  double l2_shrinkage = 0;
  double beta = 0;
  double clip_min = -HUGE_VAL;
  double clip_max = HUGE_VAL;
  bool multiply_linear_by_lr = false;
  bool warm_start = false;
};

// The square root is a type of its own because a loop that may call pow does not vectorise.
template <class S, bool kSquareRoot>
class FtrlRule {
 public:
  static constexpr int kSlots = 2;  // accumulator, linear

  explicit FtrlRule(const FtrlSettings& settings)
      : exponent_(static_cast<S>(-settings.lr_power)),
        shrinkage_(static_cast<S>(2 * settings.l2_shrinkage)),
        clip_min_(static_cast<S>(settings.clip_min)),
        clip_max_(static_cast<S>(settings.clip_max)),
        warm_start_(settings.warm_start) {
    // The two modes differ only in which side of the equation carries the learning rate.
    const double on_gradient = settings.multiply_linear_by_lr ? settings.lr : 1;
    const double on_power = settings.multiply_linear_by_lr ? 1 : 1 / settings.lr;
    gradient_factor_ = static_cast<S>(on_gradient);
    power_factor_ = static_cast<S>(on_power);
    threshold_ = static_cast<S>(settings.l1 * on_gradient);
    floor_ = static_cast<S>(settings.beta * on_power + 2 * settings.l2 * on_gradient);
  }

  // Returns the new weight. Every comparison is written so that a NaN passes through it.
  TSG_HOST_DEVICE S operator()(S weight, S gradient, S& accumulator, S& linear) const {
    const S old_power = power(accumulator);
    const S new_accumulator = accumulator + gradient * gradient;
    const S new_power = power(new_accumulator);
    const S old_linear = warm_start_ && linear == 0 ? linear_that_gives(weight, old_power) : linear;
    const S new_linear = old_linear + (gradient_factor_ * (gradient + shrinkage_ * weight) -
                                       power_factor_ * (new_power - old_power) * weight);
    const S denominator = power_factor_ * new_power + floor_;
    const S shrunk = (clamp(new_linear, -threshold_, threshold_) - new_linear) / denominator;
    accumulator = new_accumulator;
    linear = new_linear;
    // The product is NaN for an infinite linear term, which a clip limit would otherwise hide.
    return clamp(denominator == 0 ? S{0} : shrunk, clip_min_, clip_max_) + new_linear * S{0};
  }

  // The weight is rebuilt from the state at each step, so rounding errors do not add up.
  template <class T>
  TSG_HOST_DEVICE T store(S weight, int64_t /*element*/) const {
    return T(weight);
  }

 private:
  TSG_HOST_DEVICE static S clamp(S value, S low, S high) {
    return smaller(larger(value, low), high);
  }

  TSG_HOST_DEVICE S power(S accumulator) const {
    if constexpr (kSquareRoot) {
      return std::sqrt(accumulator);
    } else {
      return std::pow(accumulator, exponent_);
    }
  }

  TSG_HOST_DEVICE S linear_that_gives(S weight, S current_power) const {
    const S penalty = weight == 0 ? S{0} : std::copysign(threshold_, weight);
    return -weight * (power_factor_ * current_power + floor_) - penalty;
  }

  S exponent_, shrinkage_, clip_min_, clip_max_;
  S gradient_factor_, power_factor_, threshold_, floor_;
  bool warm_start_;
};

template <class S, class Body>
void with_rule(const FtrlSettings& settings, const Body& body) {
  if (settings.lr_power == -0.5) {
    body(FtrlRule<S, true>(settings));
  } else {
    body(FtrlRule<S, false>(settings));
  }
}

}  // namespace tsg
