#include "ops/encoder_plan.h"

#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include "core/error.h"

namespace tsg {
namespace {

// In the order of the enums.
constexpr std::array kKindNames = {"category", "scale", "buckets", "value",
                                   "time",     "pairs", "cross",   "bias"};
constexpr std::array kTimePartNames = {"hour", "weekday", "day", "month"};

template <class Enum, size_t kCount>
Enum read_name(std::istream& line, const std::array<const char*, kCount>& names) {
  std::string word;
  line >> word;
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) {
    line.setstate(std::ios::failbit);
    return {};
  }
  return static_cast<Enum>(found - names.begin());
}

// Reads numbers in [0, limit) up to the end of the line. Returns their count, or -1 if there are
// too many or one is bad.
template <class T, size_t kRoom>
int read_list(std::istream& line, T (&values)[kRoom], int64_t limit) {
  size_t count = 0;
  for (int64_t value = 0; !line.eof(); values[count++] = static_cast<T>(value)) {
    if (!(line >> value) || count == kRoom || value < 0 || value >= limit) {
      return -1;
    }
  }
  return static_cast<int>(count);
}

// Parses one line of a plan into `feature`, and returns whether the line is valid.
bool read_feature_line(std::istream& line, int64_t num_columns, Feature& feature) {
  feature.kind = read_name<FeatureKind>(line, kKindNames);
  if (feature.kind == FeatureKind::kBias) {
    return !line.fail() && line.eof();
  }
  line >> feature.key;
  if (feature.kind == FeatureKind::kCross) {
    feature.num_members = read_list(line, feature.members, INT32_MAX);
    return !line.fail() && feature.num_members > 0;
  }
  line >> feature.column;
  if (feature.kind == FeatureKind::kCategory) {
    line >> feature.last >> feature.is_verbatim;
    feature.separator_size = read_list(line, feature.separator, 256);
  } else if (feature.kind == FeatureKind::kTime) {
    feature.part = read_name<TimePart>(line, kTimePartNames);
  } else if (feature.kind != FeatureKind::kPairs) {
    line >> feature.point >> feature.refuses_grouping;
  }
  return !line.fail() && line.eof() && feature.column >= 0 && feature.column < num_columns &&
         feature.last >= 0 && feature.separator_size >= 0 &&
         (feature.point == '.' || feature.point == ',');
}

EncoderPlan read_encoder_plan(const std::string& text) {
  EncoderPlan plan;
  std::istringstream lines(text);
  std::string line;
  std::getline(lines, line);
  std::istringstream first(line);
  std::string word;
  require(first >> word >> plan.num_bins && word == "encoder" && first.eof() && plan.num_bins >= 0,
          "plan starts with '", line, "', but must start with 'encoder' and the number of bins");
  const std::string column = "column ";
  while (std::getline(lines, line)) {
    if (line.starts_with(column)) {
      plan.columns.push_back(line.substr(column.size()));
      continue;
    }
    std::istringstream fields(line);
    Feature& feature = plan.features.emplace_back();
    require(read_feature_line(fields, std::ssize(plan.columns), feature), "plan has the line '",
            line, "', which is no column and no feature; docs/ops.md describes the form");
    plan.has_separators |= feature.separator_size > 0;
    plan.has_pairs |= feature.kind == FeatureKind::kPairs;
  }
  require(!plan.columns.empty() && !plan.features.empty(),
          "plan has no column, or no feature, but must have at least one of each");
  for (const Feature& cross : plan.features) {
    for (int m = 0; m < cross.num_members; ++m) {
      const int64_t member = cross.members[m];
      require(member < std::ssize(plan.features) && plan.features[member].column >= 0,
              "plan crosses feature ", member,
              ", which is none that reads a column; cross only features that do");
      plan.features[member].is_crossed = true;
    }
  }
  return plan;
}

}  // namespace

std::shared_ptr<const EncoderPlan> parse_encoder_plan(const std::string& text) {
  constexpr size_t kMostRemembered = 64;
  thread_local std::map<std::string, std::shared_ptr<const EncoderPlan>> remembered;
  if (const auto found = remembered.find(text); found != remembered.end()) {
    return found->second;
  }
  auto plan = std::make_shared<const EncoderPlan>(read_encoder_plan(text));
  if (remembered.size() == kMostRemembered) {
    remembered.clear();
  }
  return remembered[text] = std::move(plan);
}

}  // namespace tsg
