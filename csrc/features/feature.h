// One feature of an encoder, as its kernel reads it. docs/features.md says what each kind does.
#pragma once

#include "core/times.h"
#include "core/views.h"

namespace tsg {

inline constexpr int kLongestSeparator = 16;
inline constexpr int kMostCrossed = 16;

// A cell that ends in this byte is a list, whose items each end in it.
inline constexpr uint8_t kEndOfItem = 0x1f;

// In a column of integers, it stands for an empty cell.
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

// One column. Row `i` has the cell `first + i * step`.
struct Cells {
  const uint8_t* bytes = nullptr;
  int64_t num_bytes = 0;
  Indices splits;                     // not checked yet
  const int64_t* integers = nullptr;  // unless there are splits
  int64_t first = 0;
  int64_t step = 1;
};

struct Feature {
  FeatureKind kind = FeatureKind::kBias;
  uint64_t key = 0;  // where the hash of its id starts
  int64_t column = -1;
  Cells cells;
  bool is_crossed = false;  // whether it is a member of a cross

  // A category's.
  int64_t last = 0;          // items of a list to keep; 0 keeps all
  bool is_verbatim = false;  // whether each spelling of a value has an id of its own
  int separator_size = 0;
  uint8_t separator[kLongestSeparator] = {};

  // A number's.
  uint8_t point = '.';
  bool refuses_grouping = false;   // whether 1.250 may be a thousand and more
  const double* fitted = nullptr;  // the median, or ascending boundaries
  int64_t num_fitted = 0;

  TimePart part = TimePart::kHour;

  // A cross's, by their positions among the features. None is a cross.
  int num_members = 0;
  int32_t members[kMostCrossed] = {};
};

}  // namespace tsg
