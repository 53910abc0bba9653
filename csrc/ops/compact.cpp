// The lookups in tables for serving, which may drop their rows of zeros and quantise the others.
#include <algorithm>

#include "core/limits.h"
#include "device/device.h"
#include "lookup/pool.h"
#include "ops/bag_arguments.h"
#include "ops/lookup.h"
#include "ops/register.h"
#include "ops/stored_table.h"

namespace tsg {
namespace {

using Formats = std::vector<std::string>;

// The arguments for several stored tables, as parallel lists.
struct StoredLists {
  const Tensors& rows;
  const Tensors& coarse;
  const Tensors& fine;
  const std::vector<int64_t>& num_embeddings;
  const Tensors& like;
  const Formats& formats;

  const Tensor& check() const {
    require(!rows.empty(), "rows is empty");
    require_length("coarse", coarse.size(), rows.size());
    require_length("fine", fine.size(), rows.size());
    require_length("num_embeddings", num_embeddings.size(), rows.size());
    require_length("like", like.size(), rows.size());
    require_length("formats", formats.size(), rows.size());
    return rows[0];
  }

  StoredArguments operator[](int64_t i) const {
    return {rows[i], coarse[i], fine[i], num_embeddings[i], like[i], formats[i]};
  }
};

// Returns the first table whose lookup met an id out of range or a damaged bitmap. `missed` has a
// flag for each table. On CUDA this waits for the stream, if any table has a bitmap.
std::optional<int64_t> first_to_miss(const Call& call, const std::vector<StoredTable>& tables,
                                     int64_t* missed) {
  if (std::ranges::none_of(tables, [](const StoredTable& own) { return own.index.has_value(); })) {
    return std::nullopt;
  }
  const std::vector<int64_t> words = download(call, Indices(missed, std::ssize(tables)));
  const auto found = std::ranges::find(words, 1);
  return found == words.end() ? std::nullopt : std::optional(found - words.begin());
}

// The lookups of one call. Finding an id's row in a bitmap also checks the id's range, so tables
// with a bitmap need no separate pass over their ids.
class CompactLookups {
 public:
  CompactLookups(Name name, const Tensor& first_rows) : call_(name, first_rows) {}

  void add(Name name, const StoredArguments& stored, const BagArguments& arguments) {
    const StoredTable& table = tables_.emplace_back(call_, name, stored);
    Bags& bags = arguments.read_but_trust_ids(call_, checks_, table.num_ids, table.rows.dtype);
    if (table.index) {
      require_count("padding_idx", arguments.padding_idx.value_or(0), INT64_MAX);
    } else {  // the kernels are quickest on ids of 32 bits
      const bool narrows = bags.ids.is_int64 && table.num_ids <= INT32_MAX;
      const auto copy = memory_.emplace_back(call_.scratch<int32_t>(narrows ? bags.num_ids : 0));
      checks_.bag_ids({"ids", arguments.index}, bags, table.num_ids,
                      narrows ? Indices(copy.get(), bags.num_ids) : Indices());
    }
    features_.push_back({&bags, arguments.index});
  }

  Tensors run() {
    checks_.run();
    const int64_t count = std::ssize(tables_);
    Tensors outputs;
    for (int64_t i = 0; i < count; ++i) {
      outputs.push_back(call_.empty({features_[i].bags->num_bags, tables_[i].rows.width},
                                    tables_[i].pooled_type));
    }
    const auto missed = zeroed<int64_t>(call_, count);
    const auto work = [&](int64_t i) { return pooling_work(*features_[i].bags, tables_[i].rows); };
    for_each_job(call_, count, work, [&](int64_t i) {
      tables_[i].pool(call_, *features_[i].bags, new_rows(outputs[i]), missed.get() + i);
    });
    if (const auto first = first_to_miss(call_, tables_, missed.get())) {
      checks_.in_range({"ids", features_[*first].position}, features_[*first].bags->ids,
                       tables_[*first].num_ids, "the table's rows");
      checks_.run();
      tables_[*first].fail_damaged();
    }
    for (int64_t i = 0; i < count; ++i) {
      if (tables_[i].result_type != tables_[i].pooled_type) {
        outputs[i] = call_.copy(outputs[i], tables_[i].result_type);
      }
    }
    return outputs;
  }

 private:
  struct Feature {
    const Bags* bags;  // owned by checks_
    int64_t position;
  };

  Call call_;
  Checks checks_{call_};
  std::vector<StoredTable> tables_;  // one for each feature
  std::vector<Feature> features_;
  std::vector<Scratch<int32_t>> memory_;
};

Tensor compact_embedding_bag(const Tensor& rows, const Tensor& coarse, const Tensor& fine,
                             int64_t num_embeddings, const Tensor& ids,
                             const OptionalTensor& offsets, const OptionalTensor& weights,
                             const std::string& mode, bool include_last_offset,
                             std::optional<int64_t> padding) {
  CompactLookups lookups("rows", rows);
  lookups.add("rows", {rows, coarse, fine, num_embeddings, rows, ""},
              {ids, offsets, weights, parse_mode("mode", mode), include_last_offset, padding});
  return lookups.run()[0];
}

Tensors stored_bags(const Tensors& rows, const Tensors& coarse, const Tensors& fine,
                    const std::vector<int64_t>& num_embeddings, const Tensors& like,
                    const Formats& formats, const std::vector<int64_t>& feature_tables,
                    const Tensors& ids, const std::vector<OptionalTensor>& offsets,
                    const std::vector<OptionalTensor>& weights,
                    const std::vector<std::string>& modes,
                    const std::vector<bool>& include_last_offset,
                    const std::vector<int64_t>& padding) {
  const StoredLists stored{rows, coarse, fine, num_embeddings, like, formats};
  require_features(feature_tables, rows.size(), ids.size(), offsets.size(), weights.size());
  CompactLookups lookups({"rows", 0}, stored.check());
  require_length("modes", modes.size(), rows.size());
  require_length("include_last_offset", include_last_offset.size(), ids.size());
  require_length("padding_idx", padding.size(), rows.size());
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t t = feature_tables[i];
    lookups.add({"rows", t}, stored[t],
                {ids[i], offsets[i], weights[i], parse_mode({"modes", t}, modes[t]),
                 include_last_offset[i], listed_padding(padding[t]), ids.size() == 1 ? -1 : i});
  }
  return lookups.run();
}

Tensors compact_collection(const Tensors& rows, const Tensors& coarse, const Tensors& fine,
                           const std::vector<int64_t>& num_embeddings,
                           const std::vector<int64_t>& feature_tables, const Tensors& ids,
                           const std::vector<OptionalTensor>& offsets,
                           const std::vector<OptionalTensor>& weights,
                           const std::vector<std::string>& modes,
                           const std::vector<bool>& include_last_offset,
                           const std::vector<int64_t>& padding) {
  return stored_bags(rows, coarse, fine, num_embeddings, rows, Formats(rows.size()), feature_tables,
                     ids, offsets, weights, modes, include_last_offset, padding);
}

Tensor pool_stack(const StoredLists& stored, const Plan& plan,
                  const std::vector<OptionalTensor>& arrays) {
  Call call({"rows", 0}, stored.check());
  const auto& [rows, coarse, fine, num_embeddings, like, formats] = stored;
  const bool any_quantized = std::ranges::any_of(formats, [](auto& own) { return !own.empty(); });
  std::vector<StoredTable> tables;
  std::vector<int64_t> sizes;
  Tensors outlines = like;  // look_up reads only the widths and the type of its sums from these
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    StoredTable& table = tables.emplace_back(call, Name("rows", i), stored[i]);
    require_type({"rows", i}, like[i], tables[0].result_type);
    sizes.push_back(table.num_ids);
    if (any_quantized && table.result_type != ScalarType::Float) {
      outlines[i] = call.empty({0, table.rows.width}, ScalarType::Float);
    }
    if (any_quantized && table.rows.dtype == DType::kFloat64) {
      table.rows = new_rows(call.converted(rows[i], ScalarType::Float));
    }
  }
  const auto missed = zeroed<int64_t>(call, std::ssize(rows));
  const auto pool = [&](const Call& own, int64_t i, const Term& term) {
    Bags bags = term.bags;  // on a GPU, the bags may hold kSkippedId as well as padding
    bags.padding_id = tables[i].index && waits_to_read() ? kSkippedId : bags.padding_id;
    tables[i].pool(own, bags, term.grad, missed.get() + i, term.grad_rows);
  };
  const Tensor out = look_up({plan, outlines, arrays, nullptr, nullptr, "rows", &sizes, pool})[0];
  if (const auto first = first_to_miss(call, tables, missed.get())) {
    tables[*first].fail_damaged();
  }
  return out.scalar_type() == tables[0].result_type ? out : call.copy(out, tables[0].result_type);
}

Tensor stored_stack(const Tensors& rows, const Tensors& coarse, const Tensors& fine,
                    const std::vector<int64_t>& num_embeddings, const Tensors& like,
                    const Formats& formats, const std::vector<std::string>& layouts,
                    const Tensor& ids, const OptionalTensor& offsets,
                    const OptionalTensor& weights) {
  const StoredLists stored{rows, coarse, fine, num_embeddings, like, formats};
  stored.check();
  return pool_stack(stored, plan_of_layouts(layouts, rows.size()), {ids, offsets, weights});
}

// The lookup of a stored stack in eager mode. Each list argument costs time, so there are only two.
// For each table, `tensors` has rows, coarse, fine and like, and `numbers` has num_embeddings and
// the format's position in kRowFormats.
Tensor look_up_stored(const Tensor& handle, const Tensors& tensors,
                      const std::vector<int64_t>& numbers, const Tensor& ids,
                      const OptionalTensor& offsets) {
  const Plan& plan = Handles<Plan>::find("plan", handle);
  require_length("tensors", tensors.size(), 4 * plan.layouts.size());
  require_length("numbers", numbers.size(), 2 * plan.layouts.size());
  Tensors fields[4];
  std::vector<int64_t> sizes;
  Formats formats;
  for (size_t i = 0; i < tensors.size(); ++i) {
    fields[i % 4].push_back(tensors[i]);
  }
  for (size_t i = 0; i < numbers.size(); i += 2) {
    require_count("a format", numbers[i + 1], std::ssize(kRowFormats) - 1);
    sizes.push_back(numbers[i]);
    formats.emplace_back(kRowFormats[numbers[i + 1]]);
  }
  return pool_stack({fields[0], fields[1], fields[2], sizes, fields[3], formats}, plan,
                    {ids, offsets, std::nullopt});
}

Tensor compact_stack(const Tensors& rows, const Tensors& coarse, const Tensors& fine,
                     const std::vector<int64_t>& num_embeddings,
                     const std::vector<std::string>& layouts, const Tensor& ids,
                     const OptionalTensor& offsets, const OptionalTensor& weights) {
  return stored_stack(rows, coarse, fine, num_embeddings, rows, Formats(rows.size()), layouts, ids,
                      offsets, weights);
}

}  // namespace

TSG_KERNELS(library) {
  implement<stored_bags>(library, "stored_embedding_bags");
  implement<stored_stack>(library, "stored_embedding_stack");
  implement<look_up_stored>(library, "_look_up_stored", "stored_embedding_stack");
  implement<compact_embedding_bag>(library, "compact_embedding_bag");
  implement<compact_collection>(library, "compact_embedding_bag_collection");
  implement<compact_stack>(library, "compact_embedding_stack");
}

}  // namespace tsg
