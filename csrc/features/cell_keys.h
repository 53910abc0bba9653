// Turns the text of one cell into its keys. A key is 64 bits for one value, which the encoder
// hashes to an id. Trained tables depend on every bit of a key, so these functions must never
// change.
#pragma once

#include "features/feature.h"

// Keeps a rare case out of the CPU's loops over common cells. On a GPU the function may still be
// inlined, because a call would move the kernel's arguments to local memory.
#ifdef __CUDACC__
#define TSG_OUT_OF_LINE TSG_HOST_DEVICE
#else
#define TSG_OUT_OF_LINE TSG_HOST_DEVICE __attribute__((noinline))
#endif

namespace tsg::cell {

struct Key {
  uint64_t bits = 0;
  CellFault fault = CellFault::kNone;
};

inline constexpr double kMissingNumber = -1.7e308;  // far from any number that real data holds
inline constexpr uint64_t kMissingBucket = UINT64_MAX;
inline constexpr uint64_t kPairKey = 0xDECAFCAFFE;  // the hash key of TensorFlow's crosses
inline constexpr double kFarSeconds = 1e11;         // past the year 5000, so probably milliseconds

TSG_HOST_DEVICE inline bool is_space(uint8_t byte) {
  return byte <= ' ' && (byte == ' ' || (byte >= '\t' && byte <= '\r'));
}

TSG_HOST_DEVICE inline bool is_digit(uint8_t byte) {
  return byte >= '0' && byte <= '9';
}

TSG_HOST_DEVICE inline Text trimmed(Text text) {
  while (text.size > 0 && is_space(text.bytes[text.size - 1])) {
    --text.size;
  }
  while (text.size > 0 && is_space(text.bytes[0])) {
    text = {text.bytes + 1, text.size - 1};
  }
  return text;
}

TSG_HOST_DEVICE inline bool is_marked_list(Text cell) {
  return cell.size > 0 && cell.bytes[cell.size - 1] == kEndOfItem;
}

// Returns whether `text` equals `word`, ignoring case. `word` must be in lower case.
TSG_HOST_DEVICE inline bool spells(Text text, const char* word) {
  int64_t i = 0;
  for (; i < text.size && word[i] != '\0'; ++i) {
    const uint8_t byte = text.bytes[i];
    if ((byte >= 'A' && byte <= 'Z' ? byte + ('a' - 'A') : byte) != word[i]) {
      return false;
    }
  }
  return i == text.size && word[i] == '\0';
}

TSG_HOST_DEVICE inline uint64_t bits_of(double number) {
  uint64_t bits = 0;
  memcpy(&bits, &number, sizeof(bits));
  return bits;
}

// Categories

// Turns "101.0" into "101", because an integer column that has a null is often written as floats.
// Other text is returned unchanged.
TSG_OUT_OF_LINE inline Text without_zero_fraction(Text text) {
  int64_t point = text.size - 1;
  while (point > 0 && text.bytes[point] == '0') {
    --point;
  }
  const int64_t sign = text.bytes[0] == '-' ? 1 : 0;
  bool is_whole = text.bytes[point] == '.' && point > sign;
  for (int64_t i = sign; is_whole && i < point; ++i) {
    is_whole = is_digit(text.bytes[i]);
  }
  if (!is_whole) {
    return text;
  }
  return sign == 1 && point == 2 && text.bytes[1] == '0' ? Text{text.bytes + 1, 1}
                                                         : Text{text.bytes, point};
}

TSG_OUT_OF_LINE inline uint64_t key_of_category(Text text, bool is_verbatim) {
  const uint8_t flags[] = {'t', 'r', 'u', 'e', 'f', 'a', 'l', 's', 'e'};
  if (!is_verbatim && text.size >= 2) {
    if (spells(text, "true") || spells(text, "false")) {
      text.bytes = text.size == 4 ? flags : flags + 4;
    } else if (text.size == 2 && text.bytes[0] == '\\' && text.bytes[1] == 'N') {
      text.size = 0;  // a null, as databases write it
    } else if (text.bytes[text.size - 1] == '0') {
      text = without_zero_fraction(text);
    }
  }
  return fingerprint64(text);
}

// Numbers

// Returns whether the text is empty, or is a marker that programs and spreadsheets write in place
// of a finite number or a time.
TSG_HOST_DEVICE inline bool is_missing(Text text) {
  if (text.size == 0) {
    return true;
  }
  const uint8_t first = text.bytes[0];
  const uint8_t last = text.bytes[text.size - 1];
  const Text unsigned_text =
      first == '-' || first == '+' ? Text{text.bytes + 1, text.size - 1} : text;
  return (first == '#' && (last == '!' || last == '?')) || spells(unsigned_text, "inf") ||
         spells(unsigned_text, "infinity") || spells(unsigned_text, "nan") || spells(text, "na") ||
         spells(text, "n/a") || spells(text, "#n/a") || spells(text, "<na>") ||
         spells(text, "nat") || spells(text, "null") || spells(text, "none") || spells(text, "\\n");
}

// Returns whether the text has the form of 1.250, in which the point may separate thousands.
TSG_HOST_DEVICE inline bool may_be_grouped(Text text) {
  const int64_t sign = text.bytes[0] == '-' ? 1 : 0;
  const int64_t point = text.size - 4;
  bool fits = point > sign && point <= sign + 3 && text.bytes[sign] != '0';
  for (int64_t i = sign; fits && i < text.size; ++i) {
    fits = i == point ? text.bytes[i] == '.' : is_digit(text.bytes[i]);
  }
  return fits;
}

// Buckets a number by two things: its power of two, which suits long tails, and its distance from
// the median, to half a power of two, which suits values that lie close together far from zero.
// Adding 0.0 turns -0.0 into 0.0.
TSG_HOST_DEVICE inline uint64_t key_of_scale(double number, double median) {
  const auto size = static_cast<int64_t>(bits_of(number + 0.0));
  const auto distance = static_cast<int64_t>(bits_of(number - median + 0.0));
  return static_cast<uint64_t>((distance >> 51) + (size >> 52) * (1 << 13));
}

TSG_HOST_DEVICE inline uint64_t key_of_number(const Feature& feature, double number) {
  if (feature.kind == FeatureKind::kScale) {
    return key_of_scale(number, feature.fitted[0]);
  }
  if (feature.kind == FeatureKind::kValue) {
    return bits_of(number == kMissingNumber ? double{NAN} : number);
  }
  const double* boundaries = feature.fitted;
  const auto is_above = [=](int64_t i) { return boundaries[i] > number; };
  return number == kMissingNumber ? kMissingBucket : first_reaching(feature.num_fitted, is_above);
}

TSG_OUT_OF_LINE inline Key read_number(const Feature& feature, Text text) {
  double number = NumberReader(text).read(feature.point);
  if (!std::isfinite(number)) {  // the text is no number, or overflows a double
    const bool is_flag = spells(text, "true") || spells(text, "false");
    if (std::isnan(number) && !is_flag && !is_missing(text)) {
      return {0, CellFault::kNotNumber};
    }
    number = !is_flag ? kMissingNumber : text.size == 4 ? 1 : 0;
  } else if (feature.refuses_grouping && may_be_grouped(text)) {
    return {0, CellFault::kMayBeGrouped};
  }
  return {key_of_number(feature, number)};
}

// Times

TSG_OUT_OF_LINE inline Key read_time(TimePart part, Text text) {
  int64_t seconds = 0;
  if (!IsoTimeReader(text).read(seconds)) {
    const double number = NumberReader(text).read('.');
    if (std::isnan(number)) {
      return is_missing(text) ? Key{kMissingBucket} : Key{0, CellFault::kNotTime};
    }
    if (number <= -kFarSeconds || number >= kFarSeconds) {
      return {0, CellFault::kFarTime};
    }
    seconds = static_cast<int64_t>(floor(number));
  }
  return {static_cast<uint64_t>(calendar::part_of(seconds, part))};
}

// Returns the key of one value, for a feature of any kind that reads a column except kPairs.
TSG_HOST_DEVICE inline Key read_value(const Feature& feature, Text text) {
  if (feature.kind == FeatureKind::kCategory) {
    return {key_of_category(text, feature.is_verbatim)};
  }
  return feature.kind == FeatureKind::kTime ? read_time(feature.part, text)
                                            : read_number(feature, text);
}

// Lists

// Iterates over the items of a list cell, and skips the empty ones.
class Items {
 public:
  TSG_HOST_DEVICE Items(const Feature& feature, Text cell)
      : feature_(&feature), rest_(cell), is_marked_(is_marked_list(cell)) {}

  TSG_HOST_DEVICE bool next(Text& item) {
    while (rest_.size > 0) {
      int64_t size = 0;
      while (size < rest_.size && !separates_at(size)) {
        ++size;
      }
      item = feature_->is_verbatim ? Text{rest_.bytes, size} : trimmed({rest_.bytes, size});
      const int64_t taken = smaller(rest_.size, size + (is_marked_ ? 1 : feature_->separator_size));
      rest_ = {rest_.bytes + taken, rest_.size - taken};
      if (item.size > 0) {
        return true;
      }
    }
    return false;
  }

  TSG_HOST_DEVICE int64_t count() const {
    Items copy = *this;
    int64_t count = 0;
    for (Text item{}; copy.next(item); ++count) {
    }
    return count;
  }

 private:
  TSG_HOST_DEVICE bool separates_at(int64_t at) const {
    if (is_marked_) {
      return rest_.bytes[at] == kEndOfItem;
    }
    bool same = at + feature_->separator_size <= rest_.size;
    for (int i = 0; same && i < feature_->separator_size; ++i) {
      same = rest_.bytes[at + i] == feature_->separator[i];
    }
    return same;
  }

  const Feature* feature_;
  Text rest_;
  bool is_marked_;
};

// Iterates over space-separated tokens of the form `index`, `index:value` or `field:index:value`. A
// cell that starts with a bar is in Vowpal Wabbit's format, where `|field` or `|field:factor`
// applies to the tokens after it.
class Pairs {
 public:
  TSG_HOST_DEVICE explicit Pairs(Text cell)
      : rest_(cell), has_bars_(cell.size > 0 && cell.bytes[0] == '|') {}

  TSG_HOST_DEVICE int64_t count() const {
    Pairs copy = *this;
    int64_t count = 0;
    for (Text token{}; copy.next_token(token);) {
      count += is_bar(token) ? 0 : 1;
    }
    return count;
  }

  // Reads the next token's key and weight. Returns false at the end of the cell, or at a bad token,
  // in which case it also clears `is_valid`.
  TSG_HOST_DEVICE bool next(uint64_t& key, float& weight) {
    for (Text token{}; next_token(token);) {
      Text parts[3] = {};
      const int count = split(token, parts);
      const double value = count > 1 ? NumberReader(parts[count - 1]).read('.') : 1;
      const double scaled = is_bar(token) ? value : value * factor_;
      is_valid = count > 0 && !(has_bars_ && count == 3) && fabs(scaled) <= kLargestWeight;
      if (!is_valid) {
        return false;
      }
      if (is_bar(token)) {
        field_ = key_of_category({parts[0].bytes + 1, parts[0].size - 1}, true);
        factor_ = value;
        continue;
      }
      const uint64_t index = key_of_category(parts[count == 3 ? 1 : 0], true);
      const uint64_t field = has_bars_    ? field_
                             : count == 3 ? key_of_category(parts[0], true)
                                          : index;
      key = extend_hash(extend_hash(kPairKey, field), index) % INT64_MAX;
      weight = static_cast<float>(scaled);
      return true;
    }
    return false;
  }

  bool is_valid = true;

 private:
  static constexpr double kLargestWeight = 3.4e38;  // about the largest float32

  TSG_HOST_DEVICE static bool is_gap(uint8_t byte) { return is_space(byte) || byte == kEndOfItem; }
  TSG_HOST_DEVICE bool is_bar(Text token) const { return has_bars_ && token.bytes[0] == '|'; }

  TSG_HOST_DEVICE bool next_token(Text& token) {
    while (rest_.size > 0 && is_gap(rest_.bytes[0])) {
      rest_ = {rest_.bytes + 1, rest_.size - 1};
    }
    int64_t size = smaller<int64_t>(rest_.size, 1);
    while (size < rest_.size && !is_gap(rest_.bytes[size]) &&
           !(has_bars_ && rest_.bytes[size] == '|')) {
      ++size;
    }
    token = {rest_.bytes, size};
    rest_ = {rest_.bytes + size, rest_.size - size};
    return size > 0;
  }

  // Returns the number of parts, or 0 if one is empty or there are too many.
  TSG_HOST_DEVICE static int split(Text token, Text (&parts)[3]) {
    int count = 0;
    for (int64_t begin = 0, end = 0; end <= token.size; ++end) {
      if (end == token.size || token.bytes[end] == ':') {
        if (count == 3 || end == begin) {
          return 0;
        }
        parts[count++] = {token.bytes + begin, end - begin};
        begin = end + 1;
      }
    }
    return count;
  }

  Text rest_;
  bool has_bars_;
  uint64_t field_ = 0;
  double factor_ = 1;
};

}  // namespace tsg::cell
