// One feature of an encoder, as its kernel reads it. docs/features.md says what each kind does.
#pragma once

#include "core/times.h"
#include "core/views.h"

namespace tsg {

inline constexpr int kLongestSeparator = 16;
inline constexpr int kMostCrossed = 16;

// A cell that ends in this byte is a list, and the same byte ends each of its items.
inline constexpr uint8_t kEndOfItem = 0x1f;

// In a column of integers, this value stands for an empty cell.
inline constexpr int64_t kNullInteger = INT64_MIN;

enum class FeatureKind : uint8_t {
  kCategory,
  kScale,    // a number, by its power of two and its distance from the median
  kBuckets,  // a number, by boundaries
  kValue,    // a number's own bits in place of an id, for fitting
  kTime,
  kPairs,
  kCross,
  kBias,  // the last bin, in every example
};

// Why a cell has no id.
enum class CellFault : uint8_t {
  kNone,
  kBadSplits,
  kTooLong,
  kUnfitted,
  kNotNumber,
  kMayBeGrouped,
  kNotTime,
  kFarTime,
  kNotPair,
  kLargeCross,
  kCount,
};

// The cells of one column. Row `i` has the cell at index `first + i * step`.
struct Cells {
  const uint8_t* bytes = nullptr;
  int64_t num_bytes = 0;
  Indices splits;                     // not checked yet
  const int64_t* integers = nullptr;  // used if `splits` is absent
  int64_t first = 0;
  int64_t step = 1;
};

struct Feature {
  FeatureKind kind = FeatureKind::kBias;
  uint64_t key = 0;  // the seed of the hash that gives the feature's ids
  int64_t column = -1;
  Cells cells;
  bool is_crossed = false;  // whether it is a member of a cross

  // For categories.
  int64_t last = 0;          // how many final items of a list to keep; 0 keeps all
  bool is_verbatim = false;  // whether each spelling of a value has an id of its own
  int separator_size = 0;
  uint8_t separator[kLongestSeparator] = {};

  // For numbers.
  uint8_t point = '.';
  bool refuses_grouping = false;   // whether to reject 1.250, which might mean 1250
  const double* fitted = nullptr;  // the median, or ascending boundaries
  int64_t num_fitted = 0;

  TimePart part = TimePart::kHour;

  // For crosses. `members` holds positions among the features, and no member is itself a cross.
  int num_members = 0;
  int32_t members[kMostCrossed] = {};
};

}  // namespace tsg
