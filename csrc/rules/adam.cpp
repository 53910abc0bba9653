// Adam on the rows that have a gradient, as torch.optim.SparseAdam defines it. The SparseCore ops
// do not count steps, and so get no bias correction.
#include "rules/define.h"

namespace tsg {
namespace {

template <class S>
struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr std::array kSettings{
      Setting{"lr"},
      Setting{"betas[0]", Range::kFraction},
      Setting{"betas[1]", Range::kFraction},
      Setting{"eps"},
      Setting{"weight_decay", Range::kAtLeastZero, 0},
      Setting{"use_sum_inside_sqrt", Range::kAny, 0},
      kClipMin,
      kClipMax,
  };
  static constexpr std::array kSlots{Slot{"exp_avg"}, Slot{"exp_avg_sq"}};
  static constexpr bool kStochasticRounding = true;

  S rate, decay, beta1, beta2, gain1, gain2, inner_eps, outer_eps;
  Clip<S> clip;

  explicit Adam(const Settings& settings) : clip(settings) {
    const double lr = settings["lr"];
    const double first = settings["betas[0]"];
    const double second = settings["betas[1]"];
    const double eps = settings["eps"];
    const auto step = static_cast<double>(settings.step);
    const double correction =
        step == 0 ? 1 : std::sqrt(1 - std::pow(second, step)) / (1 - std::pow(first, step));
    const bool inside = settings["use_sum_inside_sqrt"] != 0;
    rate = S(lr * correction);
    decay = S(1 - lr * settings["weight_decay"]);
    beta1 = S(first);
    beta2 = S(second);
    gain1 = S(1 - first);
    gain2 = S(1 - second);
    inner_eps = S(inside ? eps * eps : 0);
    outer_eps = S(inside ? 0 : eps);
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell) const {
    S& mean = cell.state[0];
    S& mean_square = cell.state[1];
    mean = beta1 * mean + gain1 * cell.gradient;
    mean_square = beta2 * mean_square + gain2 * (cell.gradient * cell.gradient);
    const S denominator = std::sqrt(mean_square + inner_eps) + outer_eps;
    cell.weight = clip(decay * cell.weight - rate * (denominator == 0 ? S{0} : mean / denominator));
  }
};

const bool kDefined = define_rule<Adam>();

}  // namespace
}  // namespace tsg
