#include "ops/stack_arguments.h"

#include <algorithm>
#include <unordered_map>

#include "core/limits.h"
#include "device/device.h"
#include "ops/bag_arguments.h"

namespace tsg {
namespace {

StackLayout parse_layout(Name name, const std::string& text) {
  std::istringstream in(text);
  StackLayout layout;
  std::string word;
  in >> word >> layout.num_inputs >> layout.num_columns >> layout.width;
  require(in && word == "stack", name, " starts with '", text.substr(0, text.find('\n')),
          "', but must start with 'stack', the features, the columns and the width");
  require_count("the number of features", layout.num_inputs, kMaxParts);
  require_count("the number of columns", layout.num_columns, kMaxIds);
  require_count("the width", layout.width, layout.num_columns);
  StackFeature last{};
  while (!(in >> std::ws).eof()) {
    StackFeature next{};
    int64_t position = 0;
    int64_t column = 0;
    std::string feature;
    in >> position >> column >> next.first_row >> next.rows >> word >> next.padding_id;
    require(bool(std::getline(in >> std::ws, feature)), name, " is cut short or garbled in line ",
            layout.features.size() + 2);
    next.mode = parse_mode("a feature's mode", word);
    require_count("a feature's position", position, layout.num_inputs - 1);
    require_count("a feature's column", column, layout.num_columns - layout.width);
    next.name = lasting(feature);
    next.position = static_cast<int32_t>(position);
    next.column = static_cast<int32_t>(column);
    require_count("a feature's first row", next.first_row, kMaxRows);
    require_count("a feature's rows", next.rows, kMaxRows);
    require_count("a feature's padding", listed_padding(next.padding_id).value_or(0),
                  next.padding_id == kNoPadding ? 0 : next.rows - 1);
    const bool shares_table = next.first_row == last.first_row && next.rows == last.rows;
    require(shares_table || next.first_row >= last.first_row + last.rows, name, " puts feature ",
            feature, " at row ", next.first_row, ", inside or before an earlier table");
    layout.features.push_back(last = next);
  }
  require(!layout.features.empty(), name, " has no feature");
  return layout;
}

}  // namespace

SharedLayout read_layout(Name name, const std::string& text, int64_t rows,
                         std::optional<int64_t> width) {
  constexpr size_t kMostRemembered = 256;
  thread_local std::unordered_map<std::string, SharedLayout> parsed;
  auto found = parsed.find(text);
  if (found == parsed.end()) {
    if (parsed.size() >= kMostRemembered) {
      parsed.clear();
    }
    found = parsed.emplace(text, std::make_shared<StackLayout>(parse_layout(name, text))).first;
  }
  const StackLayout& layout = *found->second;
  const int64_t needed = layout.features.back().first_row + layout.features.back().rows;
  require_count("the number of rows", rows, kMaxRows);
  require(needed <= rows && layout.width == width.value_or(layout.width), name, " needs ", needed,
          " rows of width ", layout.width, ", but its matrix has ", rows, " of width ",
          width.value_or(layout.width));
  return found->second;
}

void require_whole_output(const std::vector<SharedLayout>& layouts) {
  const StackLayout& first = *layouts[0];
  std::vector<std::pair<int64_t, int64_t>> columns;
  std::vector<bool> taken(first.num_inputs);
  for (const SharedLayout& layout : layouts) {
    require(layout->num_inputs == first.num_inputs && layout->num_columns == first.num_columns,
            "layouts disagree on the number of features or of columns");
    for (const StackFeature& feature : layout->features) {
      require(!taken[feature.position], "layouts read position ", feature.position, " twice");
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
            ", or write it twice");
    next += width;
  }
}

StackInput StackArguments::read(Call& call, const StackLayout& layout, DType dtype, Checks& checks,
                                Fault* fault) const {
  const BagArguments arguments{ids, offsets, weights, Mode::kSum, true, std::nullopt};
  const Bags& bags = arguments.read_but_trust_ids(call, checks, 0, dtype);
  StackInput input = input_of(bags, layout);
  input.may_wait = fault == nullptr || !waits_to_read();
  input.may_wait ? checks.run() : checks.start(fault);
  input.bags = offsets ? bags : input.bags;
  return input;
}

StackInput StackArguments::read_shapes(Call& call, const StackLayout& layout, DType dtype) const {
  const BagArguments arguments{ids, offsets, weights, Mode::kSum, true, std::nullopt};
  StackInput input = input_of(arguments.read_shapes(call, 0, dtype), layout);
  input.may_wait = false;
  return input;
}

StackInput StackArguments::input_of(const Bags& bags, const StackLayout& layout) const {
  const int64_t features = layout.num_inputs;
  if (!offsets) {
    require(ids.size(1) == features, "ids has shape ", ShapeOf{ids},
            ", but must have a column for each of the ", features, " features");
    Bags each_id = single_entry_bags(bags.num_ids, bags.ids);
    each_id.weights = bags.weights;
    return {each_id, ids.size(0), /*by_sample=*/true};
  }
  require(bags.num_bags % features == 0, "offsets has ", bags.offsets.size,
          " entries, but must have features * batch + 1, with ", features, " features");
  return {bags, bags.num_bags / features, /*by_sample=*/false};
}

void require_output_shape(const Matrix& grad, const StackLayout& layout, const StackInput& input) {
  require(grad.rows == input.batch && grad.width == layout.num_columns, "grad has ", grad.rows,
          " rows of ", grad.width, ", but must have ", input.batch, " of ", layout.num_columns);
}

}  // namespace tsg
