// Parses times in ISO 8601, and splits Unix seconds into calendar fields. All results are in UTC.
#pragma once

#include "core/decimals.h"

namespace tsg {

enum class TimePart : uint8_t { kHour, kWeekday, kDay, kMonth };

namespace calendar {

inline constexpr int64_t kSecondsADay = 86400;

TSG_HOST_DEVICE inline int64_t divide_down(int64_t value, int64_t divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

// Returns the days from 1970-01-01 to March 1 of `year`. Starting the year in March puts the leap
// day at its end.
TSG_HOST_DEVICE inline int64_t days_to_march(int64_t year) {
  const int64_t leap_days = divide_down(year, 4) - divide_down(year, 100) + divide_down(year, 400);
  return 365 * year + leap_days - 719468;
}

// Returns the days from 1970-01-01 to the first of `month`, which may be 13 for the next January.
// The formula relies on every five months from March on having 153 days.
TSG_HOST_DEVICE inline int64_t days_to_month(int64_t year, int64_t month) {
  return days_to_march(year - (month < 3 ? 1 : 0)) + (153 * ((month + 9) % 12) + 2) / 5;
}

TSG_HOST_DEVICE inline bool is_date(int64_t year, int64_t month, int64_t day) {
  return month >= 1 && month <= 12 && day >= 1 &&
         day <= days_to_month(year, month + 1) - days_to_month(year, month);
}

// Monday is weekday 0. Days and months count from 1.
TSG_HOST_DEVICE inline int64_t part_of(int64_t seconds, TimePart part) {
  const int64_t days = divide_down(seconds, kSecondsADay);
  if (part == TimePart::kHour) {
    return (seconds - days * kSecondsADay) / 3600;
  }
  if (part == TimePart::kWeekday) {
    return days + 3 - 7 * divide_down(days + 3, 7);
  }
  int64_t year = 1971 + divide_down(400 * days, 146097);  // the days of 400 years
  while (days_to_march(year) > days) {
    --year;
  }
  const int64_t day_of_year = days - days_to_march(year);
  const int64_t months = (5 * day_of_year + 2) / 153;
  return part == TimePart::kDay ? day_of_year - (153 * months + 2) / 5 + 1 : (months + 2) % 12 + 1;
}

}  // namespace calendar

// Parses a date, an optional time of day, and an optional zone. Dashes and colons may be left out.
class IsoTimeReader {
 public:
  TSG_HOST_DEVICE explicit IsoTimeReader(Text text) : next_(text.bytes), end_(next_ + text.size) {}

  // Returns whether the whole text is such a time, and if so sets `seconds` to its Unix time.
  TSG_HOST_DEVICE bool read(int64_t& seconds) {
    const int64_t year = take_number(4, 9999);
    const bool has_dashes = take('-');
    const int64_t month = take_number(2, 12);
    is_valid_ &= take('-') == has_dashes;
    const int64_t day = take_number(2, 31);
    if (!is_valid_ || !calendar::is_date(year, month, day)) {
      return false;
    }
    seconds = (calendar::days_to_month(year, month) + day - 1) * calendar::kSecondsADay;
    if (take('T') || take('t') || take(' ')) {
      seconds += take_clock();
      seconds -= take_zone();
    }
    // Eight bare digits are more likely Unix seconds than a date of another century.
    return is_valid_ && next_ == end_ && (has_dashes || (year >= 1900 && year < 2100));
  }

 private:
  TSG_HOST_DEVICE bool at_digit() const { return next_ != end_ && *next_ >= '0' && *next_ <= '9'; }

  TSG_HOST_DEVICE bool take(uint8_t wanted) {
    const bool found = next_ != end_ && *next_ == wanted;
    next_ += found ? 1 : 0;
    return found;
  }

  TSG_HOST_DEVICE int64_t take_number(int digits, int64_t most) {
    int64_t value = 0;
    for (; digits > 0 && at_digit(); --digits) {
      value = value * 10 + (*next_++ - '0');
    }
    is_valid_ &= digits == 0 && value <= most;
    return value;
  }

  TSG_HOST_DEVICE int64_t take_clock() {
    int64_t seconds = 3600 * take_number(2, 23);
    if (take(':') || at_digit()) {
      seconds += 60 * take_number(2, 59);
      if (take(':') || at_digit()) {
        seconds += smaller<int64_t>(take_number(2, 60), 59);  // 60 is a leap second
        if (take('.') || take(',')) {
          for (take_number(1, 9); at_digit(); ++next_) {
          }
        }
      }
    }
    return seconds;
  }

  // Parses the time zone, and returns the seconds by which the zone is ahead of UTC.
  TSG_HOST_DEVICE int64_t take_zone() {
    take(' ');
    if (take('U')) {
      is_valid_ &= take('T') && take('C');
      return 0;
    }
    if (next_ == end_ || take('Z') || take('z')) {
      return 0;
    }
    const bool is_behind = take('-');
    is_valid_ &= is_behind || take('+');
    const int64_t ahead = take_clock();
    return is_behind ? -ahead : ahead;
  }

  const uint8_t* next_;
  const uint8_t* end_;
  bool is_valid_ = true;
};

}  // namespace tsg
