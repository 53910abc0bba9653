// Adagrad, as torch.optim.Adagrad defines it.
#include "rules/define.h"

namespace tsg {
namespace {

template <class S>
struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr std::array kSettings{
      Setting{"lr"},
      Setting{"lr_decay", Range::kAtLeastZero, 0},
      Setting{"weight_decay", Range::kAtLeastZero, 0},
      Setting{"initial_accumulator_value", Range::kAtLeastZero, 0},
      Setting{"eps", Range::kAtLeastZero, 0},
      Setting{"maximize", Range::kAny, 0},
      kClipMin,
      kClipMax,
  };
  static constexpr std::array kSlots{Slot{"sum", Per::kElement, "initial_accumulator_value"}};
  static constexpr bool kStochasticRounding = true;

  S lr, weight_decay, eps, direction;
  Clip<S> clip;

  explicit Adagrad(const Settings& settings)
      : lr(S(settings["lr"] /
             (1 + double(larger<int64_t>(settings.step - 1, 0)) * settings["lr_decay"]))),
        weight_decay(S(settings["weight_decay"])),
        eps(S(settings["eps"])),
        direction(settings["maximize"] != 0 ? -1 : 1),
        clip(settings) {}

  TSG_HOST_DEVICE void update(Cell<S>& cell) const {
    S& sum = cell.state[0];
    const S descent = direction * cell.gradient + weight_decay * cell.weight;
    sum += descent * descent;
    const S denominator = std::sqrt(sum) + eps;
    cell.weight = clip(cell.weight - lr * (denominator == 0 ? S{0} : descent / denominator));
  }
};

const bool kDefined = define_rule<Adagrad>();

}  // namespace
}  // namespace tsg
