// Makes a struct that follows core/rule.h into a Rule, for the device that is being built for.
#pragma once

#include "lookup/rules.h"
#include "update.h"

#ifdef __CUDACC__
#pragma nv_diag_suppress 177  // "never referenced": only Formula<float>'s constants are read
#endif

namespace tsg {

template <template <class> class Formula>
void check_formula(const Settings& settings, DType dtype) {
  with_sum_type(dtype, [&]<class S>() { (void)Formula<S>(settings); });
}

// A rule may define a static `apply<T>` that chooses among variants of its formula by the settings.
// That keeps the choice out of the loops, which then vectorise.
template <template <class> class Formula>
void apply_formula(const Context& context, const Pooling& gradient, const Update& update) {
  with_float_type(update.table.dtype, [&]<class T>() {
    using Typed = Formula<Sum<T>>;
    if constexpr (requires { Typed::template apply<T>(context, gradient, update); }) {
      Typed::template apply<T>(context, gradient, update);
    } else {
      update_rows<T>(context, gradient, update, Typed(update.settings));
    }
  });
}

template <template <class> class Formula>
bool define_rule() {
  using Declared = Formula<float>;
  static_assert(kSlotCount<Declared> <= kMaxSlots);
  static_assert(std::ranges::is_sorted(Declared::kSlots, {}, &Slot::per));
  static_assert(kReducesRow<Declared> || kElementSlotCount<Declared> == kSlotCount<Declared>);
  Rule rule{Declared::kName, Declared::kSettings, Declared::kSlots, check_formula<Formula>,
            apply_formula<Formula>};
  if constexpr (requires { &Declared::may_refuse; }) {
    rule.may_refuse = Declared::may_refuse;
    rule.check_rows = Declared::check_rows;
  }
  return add_rule(rule);
}

}  // namespace tsg
