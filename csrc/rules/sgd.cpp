// Plain gradient descent.
#include "rules/define.h"

namespace tsg {
namespace {

template <class S>
struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr std::array kSettings{Setting{"lr"}, kClipMin, kClipMax};
  static constexpr std::array<Slot, 0> kSlots{};
  static constexpr bool kStochasticRounding = true;

  S lr;
  Clip<S> clip;

  explicit Sgd(const Settings& settings) : lr(S(settings["lr"])), clip(settings) {}

  TSG_HOST_DEVICE void update(Cell<S>& cell) const {
    // The last product is NaN for an infinite gradient, which a clip limit would otherwise hide.
    cell.weight = clip(cell.weight - lr * cell.gradient) + cell.gradient * S{0};
  }
};

const bool kDefined = define_rule<Sgd>();

}  // namespace
}  // namespace tsg
