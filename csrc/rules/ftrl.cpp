// FTRL-proximal, as TensorFlow defines it, and its group penalty. docs/ftrl.md has the formulas.
// Every comparison is written so that a NaN passes through it.
#include <limits>

#include "rules/define.h"

namespace tsg {
namespace {

template <class S, bool kSquareRoot>
struct GroupFtrl;
template <class S, bool kSquareRoot>
struct GroupWarmStart;

// The square root is a variant of its own because a loop that may call pow does not vectorise.
template <class S, bool kSquareRoot>
struct Ftrl {
  static constexpr const char* kName = "ftrl";
  static constexpr std::array kSettings{
      Setting{"lr"},
      Setting{"lr_power", Range::kAtMostZero},
      Setting{"initial_accumulator_value", Range::kAtLeastZero, 0},
      Setting{"l1"},
      Setting{"l2"},
      Setting{"l21", Range::kAtLeastZero, 0},
      Setting{"l2_shrinkage", Range::kAtLeastZero, 0},
      Setting{"beta"},
      Setting{"multiply_linear_by_lr", Range::kAny, 0},
      Setting{"warm_start", Range::kAny, 0},
      kClipMin,
      kClipMax,
  };
  static constexpr std::array kSlots{
      Slot{"accumulator", Per::kElement, "initial_accumulator_value"}, Slot{"linear"}};
  // The weight is rebuilt from the state at each step, so rounding errors do not add up.
  static constexpr bool kStochasticRounding = false;

  S exponent, shrinkage, gradient_factor, power_factor, threshold, group_threshold, floor;
  Clip<S> clip;
  bool warm_start;

  explicit Ftrl(const Settings& settings)
      : exponent(S(-settings["lr_power"])),
        shrinkage(S(2 * settings["l2_shrinkage"])),
        clip(settings),
        warm_start(settings["warm_start"] != 0) {
    const double lr = settings["lr"];
    const bool multiply = settings["multiply_linear_by_lr"] != 0;
    require(multiply || 1 / lr <= std::numeric_limits<S>::max() / 2, settings.callers_name("lr"),
            " is ", lr, ", but FTRL divides by it unless ",
            settings.callers_name("multiply_linear_by_lr"), " is set");
    // The two modes differ only in which side of the equation carries the learning rate.
    const double on_gradient = multiply ? lr : 1;
    const double on_power = multiply ? 1 : 1 / lr;
    gradient_factor = S(on_gradient);
    power_factor = S(on_power);
    threshold = S(settings["l1"] * on_gradient);
    group_threshold = S(settings["l21"] * std::sqrt(double(settings.width)) * on_gradient);
    floor = S(settings["beta"] * on_power + 2 * settings["l2"] * on_gradient);
  }

  template <class Run>
  static void choose(const Settings& settings, const Run& run) {
    if constexpr (kSquareRoot) {
      if (settings["lr_power"] != -0.5) {
        return Ftrl<S, false>::choose(settings, run);
      }
    }
    if (settings["l21"] == 0) {
      return run(Ftrl(settings));
    }
    if (settings["warm_start"] != 0) {
      run(GroupWarmStart<S, kSquareRoot>(settings));
    }
    run(GroupFtrl<S, kSquareRoot>(settings));
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell) const {
    const S denominator = advance(cell);
    rebuild_weight(cell, numerator(cell), denominator);
  }

  // Adds the gradient to the state. Returns the new weight's denominator.
  TSG_HOST_DEVICE S advance(Cell<S>& cell) const {
    S& accumulator = cell.state[0];
    S& linear = cell.state[1];
    const S old_power = power(accumulator);
    accumulator += cell.gradient * cell.gradient;
    const S new_power = power(accumulator);
    const S old_linear = warm_start && linear == 0
                             ? linear_that_gives(cell.weight, denominator_at(old_power))
                             : linear;
    linear = old_linear + (gradient_factor * (cell.gradient + shrinkage * cell.weight) -
                           power_factor * (new_power - old_power) * cell.weight);
    return denominator_at(new_power);
  }

  TSG_HOST_DEVICE S numerator(const Cell<S>& cell) const {
    return clamp(cell.state[1], -threshold, threshold) - cell.state[1];
  }

  TSG_HOST_DEVICE void rebuild_weight(Cell<S>& cell, S above, S below) const {
    // The product is NaN for an infinite linear term, which a clip limit would otherwise hide.
    cell.weight = clip(below == 0 ? S{0} : above / below) + cell.state[1] * S{0};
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
};

// With l21, a row's numerators shrink together, and vanish if their norm is below a threshold.
template <class S, bool kSquareRoot>
struct GroupFtrl : Ftrl<S, kSquareRoot> {
  explicit GroupFtrl(const Settings& settings) : Ftrl<S, kSquareRoot>(settings) {
    this->warm_start = false;  // GroupWarmStart has run, if it was asked for
  }

  TSG_HOST_DEVICE S measure(Cell<S> cell) const {
    this->advance(cell);
    return this->numerator(cell) * this->numerator(cell);
  }

  TSG_HOST_DEVICE S settle(S squares, S (& /*state*/)[kMaxSlots]) const {
    const S norm = std::sqrt(squares);
    return norm <= this->group_threshold ? S{0} : 1 - this->group_threshold / norm;
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell, S kept) const {
    const S denominator = this->advance(cell);
    this->rebuild_weight(cell, kept * this->numerator(cell), denominator);
  }
};

// To reproduce a row of weights, `linear` must make up for that shrinking. This depends on the
// row's norm too, so it takes a pass of its own, before the step.
template <class S, bool kSquareRoot>
struct GroupWarmStart : Ftrl<S, kSquareRoot> {
  explicit GroupWarmStart(const Settings& settings) : Ftrl<S, kSquareRoot>(settings) {}

  TSG_HOST_DEVICE S measure(Cell<S> cell) const {
    const S shrunk = cell.weight * this->denominator_at(this->power(cell.state[0]));
    return shrunk * shrunk;
  }

  TSG_HOST_DEVICE S settle(S squares, S (& /*state*/)[kMaxSlots]) const {
    return squares == 0 ? S{1} : 1 + this->group_threshold / std::sqrt(squares);
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell, S stretch) const {
    S& linear = cell.state[1];
    const S denominator = stretch * this->denominator_at(this->power(cell.state[0]));
    linear = linear == 0 ? this->linear_that_gives(cell.weight, denominator) : linear;
  }
};

template <class S>
using UsualFtrl = Ftrl<S, /*kSquareRoot=*/true>;

const bool kDefined = define_rule<UsualFtrl>();

}  // namespace
}  // namespace tsg
