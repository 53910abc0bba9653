// Adagrad with one sum for a whole row, as FBGEMM defines it.
#include "rules/define.h"

namespace tsg {
namespace {

template <class S>
struct RowwiseAdagrad {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr std::array kSettings{Setting{"lr"}, Setting{"eps"},
                                        Setting{"initial_accumulator_value"}};
  static constexpr std::array kSlots{Slot{"sum", Per::kRow, "initial_accumulator_value"}};
  static constexpr bool kStochasticRounding = true;

  S lr, eps, per_element;

  explicit RowwiseAdagrad(const Settings& settings)
      : lr(S(settings["lr"])),
        eps(S(settings["eps"])),
        per_element(S(1 / double(larger<int64_t>(settings.width, 1)))) {}

  TSG_HOST_DEVICE S measure(Cell<S> cell) const { return cell.gradient * cell.gradient; }

  // Returns the row's learning rate.
  TSG_HOST_DEVICE S settle(S squares, S (&state)[kMaxSlots]) const {
    S& sum = state[0];
    sum += squares * per_element;
    const S denominator = std::sqrt(sum) + eps;
    return denominator == 0 ? S{0} : lr / denominator;
  }

  TSG_HOST_DEVICE void update(Cell<S>& cell, S rate) const { cell.weight -= rate * cell.gradient; }
};

const bool kDefined = define_rule<RowwiseAdagrad>();

}  // namespace
}  // namespace tsg
