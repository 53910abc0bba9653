#include "ops/bag_arguments.h"

#include "core/limits.h"

namespace tsg {

Mode parse_mode(Name name, const std::string& text) {
  if (text == "sum") {
    return Mode::kSum;
  }
  if (text == "mean") {
    return Mode::kMean;
  }
  require(text == "sqrt_n", name, " is '", text, "', but must be 'sum', 'mean' or 'sqrt_n'");
  return Mode::kSqrtN;
}

Bags& BagArguments::read_but_trust_ids(Call& call, Checks& checks, int64_t num_rows,
                                       DType dtype) const {
  const Name ids_name("ids", index, key);
  const Name offsets_name("offsets", index, key);
  require_count("the number of rows", num_rows, kMaxRows);
  Bags bags;
  bags.ids = call.indices(ids_name, ids);
  bags.num_ids = bags.ids.size;
  bags.mode = mode.value_or(Mode::kSum);
  require(mode || !(offsets || weights), ids_name,
          " is not pooled, but has offsets or weights; pass None for both, or pool it with a mode");
  require(!mode || ids.dim() == (offsets ? 1 : 2), ids_name, " has shape ", ShapeOf{ids},
          ", but must have ",
          offsets ? "1 dimension when offsets is given" : "2 dimensions when offsets is None");
  if (!mode) {
    bags.num_bags = bags.num_ids;
  } else if (offsets) {
    bags.offsets = call.index_vector(offsets_name, *offsets);
    bags.num_bags = bags.offsets.size - (include_last_offset ? 1 : 0);
    // A batch that was cut to no examples has lost its last offset too.
    if (bags.num_bags < 0 && bags.num_ids == 0) {
      bags.offsets = {};
      bags.num_bags = 0;
    }
  } else {
    bags.num_bags = ids.size(0);
    bags.bag_size = ids.size(1);
    require_count("the number of bags", bags.num_bags, kMaxIds);
  }
  if (weights) {
    const Name name("weights", index);
    require_shape(name, *weights, shape_of(ids));
    bags.weights = call.gains(name, *weights, dtype);
  }
  if (mode && padding_idx == kHasHoles) {
    bags.padding_id = kSkippedId;
  } else if (padding_idx) {
    require_count("padding_idx", *padding_idx, num_rows - 1);
    bags.padding_id = *padding_idx;
  }
  return checks.bag_offsets(offsets_name, bags, include_last_offset);
}

const Bags& BagArguments::read(Call& call, Checks& checks, int64_t num_rows, DType dtype) const {
  Bags& bags = read_but_trust_ids(call, checks, num_rows, dtype);
  checks.bag_ids({"ids", index}, bags, num_rows);
  return bags;
}

ListedBags::ListedBags(const std::vector<OptionalTensor>& arrays,
                       const std::vector<int64_t>& layouts, size_t num_tables)
    : arrays_(&arrays), layouts_(&layouts) {
  require_length("layouts", layouts.size(), arrays.size() / kArrays * kLayoutSize);
  require_length("arrays", arrays.size(), size() * kArrays);
  for (int64_t i = 0; i < size(); ++i) {
    require_count("the table in layouts", table(i), static_cast<int64_t>(num_tables) - 1);
    require_count("the mode in layouts", layouts[i * kLayoutSize + 1], kResolvedMode);
  }
}

BagArguments ListedBags::operator[](int64_t i) const {
  const OptionalTensor* arrays = arrays_->data() + i * kArrays;
  const int64_t* layout = layouts_->data() + i * kLayoutSize;
  require(has_ids(i), Name("ids", i), " is None, but must be a tensor");
  return {*arrays[0],
          arrays[1],
          arrays[2],
          layout[1] >= kUnpooledMode ? std::nullopt : std::optional(static_cast<Mode>(layout[1])),
          layout[2] != 0,
          listed_padding(layout[3]),
          size() == 1 ? -1 : i};
}

void require_features(const std::vector<int64_t>& feature_tables, size_t num_tables, size_t ids,
                      size_t offsets, size_t weights) {
  require(!feature_tables.empty(), "feature_tables is empty, but must name at least one feature");
  require_length("ids", ids, feature_tables.size());
  require_length("offsets", offsets, feature_tables.size());
  require_length("weights", weights, feature_tables.size());
  for (int64_t i = 0; i < std::ssize(feature_tables); ++i) {
    require_count({"feature_tables", i}, feature_tables[i], static_cast<int64_t>(num_tables) - 1);
  }
}

}  // namespace tsg
