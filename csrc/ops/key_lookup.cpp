#include "ops/key_lookup.h"

#include "device/device.h"
#include "index/read_keys.h"

namespace tsg {
namespace {

// A read-only first pass over the keys on a GPU, which is all that a lookup needs unless it trains.
// A training lookup learns from this pass how many keys lack a row, in the same wait that brings
// the results of the checks and the tables' facts.
class FirstPass {
 public:
  FirstPass(const Context& context, std::span<const HashTable> tables,
            std::span<const KeyInput> inputs, std::span<const KeyFeature> features, bool counts) {
    for (const KeyInput& input : inputs) {
      firsts_.push_back(firsts_.back() + input.features);
    }
    std::vector<FeatureIndex> indexes(firsts_.back());
    for (const KeyFeature& feature : features) {
      const HashTable& table = tables[feature.table];
      indexes[place_of(feature)] = FeatureIndex::of(table.index.words, table.weight.rows);
    }
    const auto on_device = upload(context, indexes);
    counted_ = counts ? zeroed<int64_t>(context, firsts_.back()) : nullptr;
    for_each_part(context, std::ssize(inputs), [&](int64_t i) {
      read_keys(context, inputs[i].input, inputs[i].features, on_device.get() + firsts_[i],
                inputs[i].rows, counts ? counted_.get() + firsts_[i] : nullptr);
    });
  }

  void read_counts(HostReads& reads) {
    absent_.resize(firsts_.back());
    reads.add(absent_.data(), counted_.get(), firsts_.back());
  }

  int64_t absent(const KeyFeature& feature) const { return absent_[place_of(feature)]; }

 private:
  int64_t place_of(const KeyFeature& feature) const {
    return firsts_[feature.input] + feature.position;
  }

  std::vector<int64_t> firsts_{0};  // of each input, among all the inputs' features
  Scratch<int64_t> counted_;
  std::vector<int64_t> absent_;
};

}  // namespace

std::vector<bool> look_up_keys(Call& call, const HashArguments& arguments,
                               std::span<const KeyInput> inputs,
                               std::span<const KeyFeature> features, FaultLog& log) {
  HashTables hashed(call, arguments, log);
  std::vector<bool> complete(hashed.tables.size());
  std::optional<FirstPass> first_pass;
  if (waits_to_read()) {
    first_pass.emplace(call, hashed.tables, inputs, features, arguments.trains());
    if (!arguments.trains()) {
      log.raise();
      return complete;
    }
    first_pass->read_counts(log.reads());
  }
  std::vector<FeatureColumns> columns;
  columns.reserve(inputs.size());
  for (const KeyInput& input : inputs) {
    columns.emplace_back(call, input.input, input.features, log.reads());
  }
  hashed.read_facts(log);
  std::vector<KeyRequest> requests;
  requests.reserve(features.size());
  for (const KeyFeature& feature : features) {
    requests.push_back({feature.table, columns[feature.input][feature.position],
                        inputs[feature.input].rows, nullptr,
                        first_pass ? std::optional(first_pass->absent(feature)) : std::nullopt});
  }
  Admission admission(call, hashed.tables, requests);
  admission.commit(/*may_defer=*/true);
  hashed.finish();
  for (int64_t t = 0; t < std::ssize(complete); ++t) {
    complete[t] = admission.is_complete(t);
  }
  return complete;
}

}  // namespace tsg
