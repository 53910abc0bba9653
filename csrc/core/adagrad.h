// Adagrad for one element, as torch.optim.Adagrad defines it.
#pragma once

#include <cmath>

#include "core/random.h"

namespace tsg {

struct AdagradSettings {
  double lr = 0;
  double lr_decay = 0;
  double weight_decay = 0;
  double eps = 0;
  bool maximize = false;
  int64_t step = 1;  // counts from 1
  int64_t seed = 0;
};

template <class S>
class AdagradRule {
 public:
  static constexpr int kSlots = 1;  // the sum of squared gradients

  explicit AdagradRule(const AdagradSettings& settings)
      : lr_(static_cast<S>(settings.lr /
                           (1 + static_cast<double>(settings.step - 1) * settings.lr_decay))),
        weight_decay_(static_cast<S>(settings.weight_decay)),
        eps_(static_cast<S>(settings.eps)),
        direction_(settings.maximize ? -1 : 1),
        seed_(scramble(scramble(settings.seed) + settings.step)) {}

  TSG_HOST_DEVICE S operator()(S weight, S gradient, S& sum, S& /*no second slot*/) const {
    const S descent = direction_ * gradient + weight_decay_ * weight;
    sum += descent * descent;
    return weight - lr_ * (descent / (std::sqrt(sum) + eps_));
  }

  template <class T>
  TSG_HOST_DEVICE T store(S weight, int64_t element) const {
    if constexpr (std::is_same_v<T, S>) {
      return weight;
    } else {
      return round_stochastically<T>(weight, rounding_noise(seed_, element));
    }
  }

 private:
  S lr_, weight_decay_, eps_, direction_;
  uint64_t seed_;
};

template <class S, class Body>
void with_rule(const AdagradSettings& settings, const Body& body) {
  body(AdagradRule<S>(settings));
}

}  // namespace tsg
