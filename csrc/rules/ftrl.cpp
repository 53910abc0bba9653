// FTRL's settings, and the passes that they call for. ftrl.h has the formulas.
#include "rules/define.h"
#include "rules/ftrl_weights.h"

namespace tsg::ftrl {
namespace {

constexpr double kNeverChanged = -1;

// Names a setting that may change during training, and the two settings that hold its lowest and
// highest values so far.
struct Extremes {
  const char* name;
  const char* lowest;
  const char* highest;
};

constexpr Extremes kLr{"lr", "lowest_lr", "highest_lr"};
constexpr std::array kPenalties{
    Extremes{"l1", "lowest_l1", "highest_l1"},
    Extremes{"l2", "lowest_l2", "highest_l2"},
    Extremes{"l21", "lowest_l21", "highest_l21"},
    Extremes{"beta", "lowest_beta", "highest_beta"},
};

constexpr Setting extreme(const char* name) {
  return {name, Range::kAny, kNeverChanged};
}

// Returns the settings with the values so far that pull the weights towards zero the most, or the
// least if `strongest` is false.
Settings extreme_settings(Settings settings, bool strongest) {
  const auto take = [&](const Extremes& each, bool highest) {
    if (const double value = settings[highest ? each.highest : each.lowest]; value >= 0) {
      settings.set(each.name, value, each.name);
    }
  };
  // With multiply_linear_by_lr, a higher lr scales the penalties up. Otherwise lr divides the
  // accumulator's power, so a lower lr pulls harder.
  take(kLr, strongest == (settings["multiply_linear_by_lr"] != 0));
  for (const Extremes& each : kPenalties) {
    take(each, strongest);
  }
  return settings;
}

template <class T, bool kSquareRoot>
void step(const Context& context, const Pooling& gradient, const Update& update) {
  using Plain = Formula<Sum<T>, kSquareRoot>;
  const Settings& settings = update.settings;
  const Plain formula(settings);
  History<Sum<T>, kSquareRoot> history{formula, formula, formula};
  BeforeUpdate adopt;
  if (settings["warm_start"] != 0) {
    if (settings[kLr.lowest] != kNeverChanged) {
      history.weakest = Plain(extreme_settings(settings, /*strongest=*/false));
      history.strongest = Plain(extreme_settings(settings, /*strongest=*/true));
    }
    if constexpr (kSquareRoot) {  // other powers are too rare to be worth a kernel
      const bool is_clipped = std::isfinite(formula.clip.low) || std::isfinite(formula.clip.high);
      const bool has_denominator = formula.floor > 0 || settings["initial_accumulator_value"] > 0;
      if (history.is_steady() && settings["l21"] == 0 && !is_clipped && has_denominator) {
        return update_rows<T>(context, gradient, update, AdoptingFormula(formula));
      }
    }
    adopt = [&](int64_t first, int64_t count) {
      adopt_weights<T>(context, gradient, first, count, update, history);
    };
  }
  if (settings["l21"] == 0) {
    update_rows<T>(context, gradient, update, formula, adopt);
  } else {
    update_rows<T>(context, gradient, update, GroupFormula<Sum<T>, kSquareRoot>(settings), adopt);
  }
}

template <class S>
struct Ftrl : Formula<S, true> {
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
      Setting{"refuse_wiping", Range::kAny, 0},
      kClipMin,
      kClipMax,
      extreme(kLr.lowest),  // if lowest_lr is unset, so are all the other extremes
      extreme(kLr.highest),
      extreme(kPenalties[0].lowest),
      extreme(kPenalties[0].highest),
      extreme(kPenalties[1].lowest),
      extreme(kPenalties[1].highest),
      extreme(kPenalties[2].lowest),
      extreme(kPenalties[2].highest),
      extreme(kPenalties[3].lowest),
      extreme(kPenalties[3].highest),
  };

  explicit Ftrl(const Settings& settings) : Formula<S, true>(settings) {
    if (settings[kLr.lowest] != kNeverChanged) {  // throw now, and not once the step has begun
      (void)Formula<S, true>(extreme_settings(settings, /*strongest=*/false));
      (void)Formula<S, true>(extreme_settings(settings, /*strongest=*/true));
    }
  }

  template <class T>
  static void apply(const Context& context, const Pooling& gradient, const Update& update) {
    if (update.settings["lr_power"] == -0.5) {
      step<T, true>(context, gradient, update);
    } else {
      step<T, false>(context, gradient, update);
    }
  }

  static bool may_refuse(const Settings& settings) { return settings["refuse_wiping"] != 0; }

  static void check_rows(const Context& context, const Pooling& gradient, const Update& update,
                         Finding subject, Fault* fault) {
    subject.objection =
        "but no state that gives it, so FTRL would wipe it. Start from zeros (init_std=0 in a "
        "hash table), or pass warm_start=True to keep the weights, or warm_start=False for "
        "TensorFlow's numbers";
    with_float_type(update.table.dtype, [&]<class T>() {
      find_weight_without_state<T>(context, gradient, update, subject, fault);
    });
  }
};

const bool kDefined = define_rule<Ftrl>();

}  // namespace
}  // namespace tsg::ftrl
