// An encoder's features, from the text that an exported model holds. docs/ops.md has its form.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "features/feature.h"

namespace tsg {

struct EncoderPlan {
  int64_t num_bins = 0;
  std::vector<std::string> columns;  // their names, for errors
  std::vector<Feature> features;     // without their cells and fitted values
  bool has_separators = false;
  bool has_pairs = false;
};

// Parses a plan. Each thread caches the plans that it has parsed.
std::shared_ptr<const EncoderPlan> parse_encoder_plan(const std::string& text);

}  // namespace tsg
