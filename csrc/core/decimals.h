// Formats and parses decimal numbers. Kernels cannot use <charconv>, which a GPU lacks.
#pragma once

#include <cmath>

#include "core/hashes.h"

namespace tsg {

class Digits {
 public:
  TSG_HOST_DEVICE explicit Digits(int64_t value, bool is_unsigned = false) {
    const bool is_negative = value < 0 && !is_unsigned;
    uint64_t rest = is_negative ? 0 - static_cast<uint64_t>(value) : value;
    for (; rest > 0 || first_ == kLongest; rest /= 10) {
      bytes_[--first_] = '0' + rest % 10;
    }
    if (is_negative) {
      bytes_[--first_] = '-';
    }
  }

  TSG_HOST_DEVICE Text text() const { return {bytes_ + first_, kLongest - first_}; }

 private:
  static constexpr int kLongest = 20;
  uint8_t bytes_[kLongest] = {};
  int first_ = kLongest;
};

// Reads a sign, digits with at most one `point`, and an exponent. Anything else gives NaN.
class NumberReader {
 public:
  TSG_HOST_DEVICE explicit NumberReader(Text text) : next_(text.bytes), end_(next_ + text.size) {}

  TSG_HOST_DEVICE double read(uint8_t point) {
    const bool negative = take_sign();
    int64_t count = take_digits(/*in_fraction=*/false);
    if (take(point)) {
      count += take_digits(/*in_fraction=*/true);
    }
    const bool bad_exponent = (take('e') || take('E')) && !take_exponent();
    if (count == 0 || bad_exponent || next_ != end_) {
      return NAN;
    }
    return negative ? -magnitude() : magnitude();
  }

 private:
  static constexpr int64_t kExactPower = 22;  // the largest power of ten that is exact in a double
  static constexpr int64_t kPastAnyDouble = 400;

  TSG_HOST_DEVICE bool at_digit() const { return next_ != end_ && *next_ >= '0' && *next_ <= '9'; }

  TSG_HOST_DEVICE bool take(uint8_t wanted) {
    const bool found = next_ != end_ && *next_ == wanted;
    next_ += found ? 1 : 0;
    return found;
  }

  TSG_HOST_DEVICE bool take_sign() { return !take('+') && take('-'); }

  TSG_HOST_DEVICE int64_t take_digits(bool in_fraction) {
    const uint8_t* first = next_;
    for (; at_digit(); ++next_) {
      const bool fits = digits_ < INT64_MAX / 10;
      digits_ = fits ? digits_ * 10 + (*next_ - '0') : digits_;
      exponent_ += (fits ? 0 : 1) - (in_fraction ? 1 : 0);
    }
    return next_ - first;
  }

  TSG_HOST_DEVICE bool take_exponent() {
    const bool negative = take_sign();
    const bool found = at_digit();
    int64_t value = 0;
    for (; at_digit(); ++next_) {
      value = smaller<int64_t>(value * 10 + (*next_ - '0'), int64_t{1} << 40);
    }
    exponent_ += negative ? -value : value;
    return found;
  }

  // Trailing zeros are removed first, so that "2.50" and "2.5" round alike.
  TSG_HOST_DEVICE double magnitude() {
    for (; exponent_ != 0 && digits_ != 0 && digits_ % 10 == 0; digits_ /= 10) {
      ++exponent_;
    }
    auto value = static_cast<double>(digits_);
    const int64_t steps = smaller(exponent_ < 0 ? -exponent_ : exponent_, int64_t{kPastAnyDouble});
    for (int64_t done = 0; done < steps;) {
      double power = 1;
      for (const int64_t end = smaller(steps, done + kExactPower); done < end; ++done) {
        power *= 10;
      }
      value = exponent_ < 0 ? value / power : value * power;
    }
    return value;
  }

  const uint8_t* next_;
  const uint8_t* end_;
  int64_t digits_ = 0;
  int64_t exponent_ = 0;
};

}  // namespace tsg
