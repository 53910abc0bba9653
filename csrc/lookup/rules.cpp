#include "lookup/rules.h"

#include <cfloat>
#include <list>

namespace tsg {
namespace {

std::list<Rule>& all_rules() {
  static std::list<Rule> rules;
  return rules;
}

// Returns null if `value` is in range, and otherwise the requirement in words, for the error.
const char* unmet_demand(Range range, double value, DType dtype) {
  // Half the largest number, as some settings are doubled.
  const double largest = (dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX) / 2;
  switch (range) {
    case Range::kAtLeastZero:
      return value >= 0 && value <= largest ? nullptr : "finite and at least 0";
    case Range::kAtMostZero:
      return value <= 0 && value >= -largest ? nullptr : "finite and at most 0";
    case Range::kFraction:
      return value >= 0 && value < 1 ? nullptr : "at least 0 and below 1";
    case Range::kAny:
      break;
  }
  return std::isnan(value) ? "a number" : nullptr;
}

}  // namespace

void Rule::check(const Settings& values, DType dtype) const {
  for (const Settings::Entry& entry : values.entries) {
    if (const char* demand = unmet_demand(entry.setting->range, entry.value, dtype)) {
      fail(entry.callers_name, " is ", entry.value, ", but must be ", demand);
    }
  }
  check_together(values, dtype);
}

bool add_rule(const Rule& rule) {
  all_rules().push_back(rule);
  return true;
}

const Rule& find_rule(std::string_view name) {
  for (const Rule& rule : all_rules()) {
    if (rule.name == name) {
      return rule;
    }
  }
  fail("rule is '", name, "', but no rule has that name");
}

}  // namespace tsg
