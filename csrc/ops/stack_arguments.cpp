#include "ops/stack_arguments.h"

#include <algorithm>
#include <unordered_map>

#include "core/limits.h"
#include "device/device.h"
#include "ops/bag_arguments.h"

namespace tsg {
namespace {

SharedLayout parse_anew(Name name, const std::string& text) {
  std::istringstream in(text);
  StackLayout sizes;
  std::string word;
  in >> word >> sizes.num_inputs >> sizes.num_columns >> sizes.width;
  require(in && word == "stack", name, " starts with '", text.substr(0, text.find('\n')),
          "', but must start with 'stack', the features, the columns and the width");
  std::vector<WideFeature> features;
  while (!(in >> std::ws).eof()) {
    WideFeature& next = features.emplace_back();
    in >> next.position >> next.column >> next.first_row >> next.rows >> word >> next.padding_id;
    require(bool(std::getline(in >> std::ws, next.name)), name, " is cut short or garbled in line ",
            features.size() + 1);
    next.mode = parse_mode("a feature's mode", word);
  }
  return make_layout(name, sizes.num_inputs, sizes.num_columns, sizes.width, features);
}

}  // namespace

SharedLayout make_layout(Name name, int64_t num_inputs, int64_t num_columns, int64_t width,
                         const std::vector<WideFeature>& features) {
  require_count("the number of features", num_inputs, kMaxParts);
  require_count("the number of columns", num_columns, kMaxIds);
  require_count("the width", width, num_columns);
  require(!features.empty(), name, " has no feature");
  auto layout = std::make_shared<StackLayout>(StackLayout{num_inputs, num_columns, width, {}});
  StackFeature last{};
  for (const WideFeature& next : features) {
    require_count("a feature's position", next.position, num_inputs - 1);
    require_count("a feature's column", next.column, num_columns - width);
    require_count("a feature's first row", next.first_row, kMaxRows);
    require_count("a feature's rows", next.rows, kMaxRows);
    if (next.padding_id != kNoPadding && next.padding_id != kHasHoles) {
      require_count("a feature's padding", next.padding_id, next.rows - 1);
    }
    const bool shares_table = next.first_row == last.first_row && next.rows == last.rows;
    require(shares_table || next.first_row >= last.first_row + last.rows, name, " puts feature ",
            next.name, " at row ", next.first_row,
            ", inside or before an earlier table; list the features by first row, with tables that "
            "do not overlap");
    last = {lasting(next.name),
            int32_t(next.position),
            int32_t(next.column),
            next.first_row,
            next.rows,
            next.padding_id,
            next.mode};
    layout->features.push_back(last);
  }
  return layout;
}

SharedLayout parse_layout(Name name, const std::string& text) {
  constexpr size_t kMostRemembered = 1024;
  thread_local std::unordered_map<std::string, SharedLayout> parsed;
  auto found = parsed.find(text);
  if (found == parsed.end()) {
    if (parsed.size() >= kMostRemembered) {
      parsed.clear();
    }
    found = parsed.emplace(text, parse_anew(name, text)).first;
  }
  return found->second;
}

SharedLayout fit_layout(Name name, SharedLayout layout, int64_t rows,
                        std::optional<int64_t> width) {
  require_count("the number of rows", rows, kMaxRows);
  const StackFeature last = layout->features.back();
  const auto is_lone = [&](const StackFeature& feature) {
    return feature.padding_id == kHasHoles && feature.first_row == 0 && feature.rows == last.rows;
  };
  if (last.rows > rows && std::ranges::all_of(layout->features, is_lone)) {
    auto shortened = std::make_shared<StackLayout>(*layout);
    for (StackFeature& feature : shortened->features) {
      feature.rows = rows;
    }
    layout = shortened;
  }
  const int64_t needed = last.first_row + layout->features.back().rows;
  require(needed <= rows && layout->width == width.value_or(layout->width), name, " needs ", needed,
          " rows of width ", layout->width, ", but its matrix has ", rows, " of width ",
          width.value_or(layout->width));
  return layout;
}

void require_whole_output(const std::vector<SharedLayout>& layouts) {
  const StackLayout& first = *layouts[0];
  std::vector<std::pair<int64_t, int64_t>> columns;
  std::vector<bool> taken(first.num_inputs);
  for (const SharedLayout& layout : layouts) {
    require(
        layout->num_inputs == first.num_inputs && layout->num_columns == first.num_columns,
        "layouts disagree on the number of features or of columns; pass the layouts of one stack");
    for (const StackFeature& feature : layout->features) {
      require(!taken[feature.position], "layouts read position ", feature.position,
              " twice; give each feature its own position");
      taken[feature.position] = true;
      columns.emplace_back(feature.column, layout->width);
    }
  }
  columns.emplace_back(first.num_columns, 0);
  if (!std::ranges::is_sorted(columns)) {
    std::ranges::sort(columns);
  }
  int64_t next = 0;
  for (const auto& [column, width] : columns) {
    require(column == next, "layouts leave out column ", smaller(column, next),
            ", or write it twice; each column must belong to one feature");
    next += width;
  }
}

StackInput StackArguments::read(Call& call, int64_t features, DType dtype, Checks& checks,
                                Fault* fault) const {
  const BagArguments arguments{ids, offsets, weights, Mode::kSum, true, std::nullopt};
  const Bags& bags = arguments.read_but_trust_ids(call, checks, 0, dtype);
  require(offsets || ids.size(1) == features, "ids has shape ", ShapeOf{ids},
          ", but must have a column for each of the ", features, " features");
  require(!offsets || bags.num_bags % features == 0, "offsets has ", bags.offsets.size,
          " entries, but must have features * batch + 1, with ", features, " features");
  const bool may_wait = fault == nullptr || !waits_to_read();
  may_wait ? checks.run() : checks.start(fault);
  if (offsets) {
    return {bags, bags.num_bags / features, /*by_sample=*/false, may_wait};
  }
  Bags each_id = single_entry_bags(bags.num_ids, bags.ids);
  each_id.weights = bags.weights;
  return {each_id, ids.size(0), /*by_sample=*/true, may_wait};
}

void require_output_shape(const Matrix& grad, const StackLayout& layout, const StackInput& input) {
  require(grad.rows == input.batch && grad.width == layout.num_columns, "grad has ", grad.rows,
          " rows of ", grad.width, ", but must have ", input.batch, " of ", layout.num_columns);
}

}  // namespace tsg
