// The interface of an optimizer's rule. Each rule is a struct in rules/, templated on the type S of
// its arithmetic. The struct has these members:
//
//   kName, kSettings, kSlots   its name, and arrays of the Setting and Slot below
//   kStochasticRounding        whether 16-bit weights need it so as not to lose small updates
//   a constructor from Settings, which throws if the settings conflict
//   void update(Cell<S>&)      the formula for one element
//
// A rule that depends on the whole row has these three in place of `update`:
//
//   S measure(Cell<S>)                   what an element adds to the row's total
//   S settle(S total, S (&state)[2])     updates the row's own slots, and returns a factor
//   void update(Cell<S>&, S factor)      the formula for one element
//
// A rule that may refuse a step also defines `may_refuse` and `check_rows` as static functions. See
// Rule in lookup/rules.h.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/random.h"

namespace tsg {

enum class Range : uint8_t { kAtLeastZero, kAtMostZero, kFraction, kAny };

struct Setting {
  std::string_view name;
  Range range = Range::kAtLeastZero;
  double unset = NAN;  // the default value; NaN makes the setting required
};

enum class Per : uint8_t { kElement, kRow };

inline constexpr int kMaxSlots = 2;

// A tensor of optimizer state. A rule must list its per-element slots before its per-row slots.
struct Slot {
  const char* name;
  Per per = Per::kElement;
  const char* initial = "";  // the setting that gives the initial value; "" starts the slot at 0
};

// One element of a row, with its summed gradient. `state` is in the order of the rule's slots.
template <class S>
struct Cell {
  S weight;
  S gradient;
  S state[kMaxSlots];
};

// The values of a rule's settings for one parameter.
class Settings {
 public:
  struct Entry {
    const Setting* setting;
    double value;
    std::string_view callers_name;  // for errors: TensorFlow's ops have names of their own
  };

  Settings() = default;
  explicit Settings(std::span<const Setting> declared) {
    entries.reserve(declared.size());
    for (const Setting& setting : declared) {
      entries.push_back({&setting, setting.unset, setting.name});
    }
  }

  double operator[](std::string_view name) const { return entries[find(name)].value; }

  std::string_view callers_name(std::string_view name) const {
    return entries[find(name)].callers_name;
  }

  void set(std::string_view name, double value, std::string_view callers_name) {
    Entry& entry = entries[find(name)];
    entry = {entry.setting, value, callers_name};
  }

  std::vector<Entry> entries;     // in the order of their declaration
  int64_t width = 1;              // the elements of a row
  DType dtype = DType::kFloat32;  // the table's
  int64_t step = 0;               // counts from 1; 0 if the caller does not count steps
  int64_t seed = 0;

 private:
  size_t find(std::string_view name) const {
    for (size_t i = 0; i < entries.size(); ++i) {
      if (entries[i].setting->name == name) {
        return i;
      }
    }
    throw std::logic_error(join("the rule declares no setting called ", name));
  }
};

// Clamps `value` to [low, high]. A NaN stays NaN.
template <class S>
TSG_HOST_DEVICE S clamp(S value, S low, S high) {
  return smaller(larger(value, low), high);
}

inline constexpr Setting kClipMin{"clip_weight_min", Range::kAny, -HUGE_VAL};
inline constexpr Setting kClipMax{"clip_weight_max", Range::kAny, HUGE_VAL};

// Clamps a new weight. A rule that uses Clip must declare kClipMin and kClipMax.
template <class S>
struct Clip {
  S low;
  S high;

  explicit Clip(const Settings& settings) {
    const double lowest = settings[kClipMin.name];
    const double highest = settings[kClipMax.name];
    require(lowest <= highest && lowest < HUGE_VAL && highest > -HUGE_VAL, kClipMin.name, " is ",
            lowest, " and ", kClipMax.name, " is ", highest,
            ", but no weight lies between them; pass a minimum that is below the maximum");
    low = static_cast<S>(lowest);
    high = static_cast<S>(highest);
  }

  TSG_HOST_DEVICE S operator()(S weight) const { return clamp(weight, low, high); }
};

template <class Formula>
inline constexpr bool kReducesRow = requires { &Formula::measure; };

template <class Formula>
inline constexpr int kSlotCount = static_cast<int>(Formula::kSlots.size());

template <class Formula>
inline constexpr int kElementSlotCount =
    static_cast<int>(std::ranges::count(Formula::kSlots, Per::kElement, &Slot::per));

// Turns a new weight into the table's type T.
template <class T, class Formula>
class WeightRounding {
 public:
  explicit WeightRounding(const Settings& settings)
      : seed_(scramble(scramble(settings.seed) + settings.step)), counted_(settings.step > 0) {}

  TSG_HOST_DEVICE T operator()(Sum<T> weight, int64_t element) const {
    if constexpr (std::is_same_v<T, Sum<T>> || !Formula::kStochasticRounding) {
      return T(weight);
    } else {
      // Without a step count, every step would get the same noise, which would bias the weights.
      // Such steps round to nearest instead, by using half a unit as the noise.
      constexpr uint32_t kHalfUnit = 1U << (22 - T::kFractionBits);
      const uint32_t noise = rounding_noise(seed_, element);
      return round_stochastically<T>(weight, counted_ ? noise : kHalfUnit);
    }
  }

 private:
  uint64_t seed_;
  uint32_t counted_;  // as wide as the noise, or the choice above does not vectorise
};

}  // namespace tsg
