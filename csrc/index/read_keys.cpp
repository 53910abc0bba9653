#include "index/read_keys.h"

#include "device/runs.h"
#include "index/probing.h"
#include "launch.h"

namespace tsg {
namespace {

// Returns the key's row, kAbsentId or kSkippedId. The index may not have been checked yet, so the
// probe stays within the index's memory whatever its facts say.
TSG_HOST_DEVICE int64_t row_in(const FeatureIndex& index, int64_t key) {
  const IndexFacts& facts = *reinterpret_cast<const IndexFacts*>(index.words);
  if (facts.seal != IndexFacts::kSeal) {
    return kAbsentId;
  }
  if (facts.has_padding != 0 && key == facts.padding_key) {
    return kSkippedId;
  }
  const KeySlots slots{reinterpret_cast<KeySlot*>(index.words + kFactWords),
                       (uint64_t(facts.num_slots) - 1) & uint64_t(index.most_slots - 1)};
  const KeySlot* slot = slot_of(slots, key, slots.home(key));
  return slot != nullptr && slot->row() < index.max_rows ? slot->row() : kAbsentId;
}

// Entries are numbered feature by feature, even if the input is a matrix, so that most runs lie
// within one feature.
struct ReadKeys {
  StackInput input;
  int64_t features;
  const FeatureIndex* indexes;
  int32_t* rows;
  int64_t* absent;

  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    const int64_t first_feature = input.feature_of(begin, features);
    int64_t missed = 0;  // of the first feature, so that the team needs one atomic for them
    for (const int64_t j : team.share(begin, end)) {
      const int64_t feature = input.feature_of(j, features);
      if (feature == features || indexes[feature].words == nullptr) {
        continue;
      }
      const int64_t at = input.position_of(j, feature, features);
      const int64_t row = row_in(indexes[feature], input.bags.ids[at]);
      rows[at] = static_cast<int32_t>(row);
      if (row == kAbsentId && feature == first_feature) {
        ++missed;
      } else if (row == kAbsentId && absent != nullptr) {
        atomic_add(absent + feature, 1);
      }
    }
    if (missed = team.sum(missed); missed > 0 && absent != nullptr && team.leads()) {
      atomic_add(absent + first_feature, missed);
    }
  }
};

}  // namespace

void read_keys(const Context& context, const StackInput& input, int64_t features,
               const FeatureIndex* indexes, int32_t* rows, int64_t* absent) {
  const int64_t count = input.bags.num_ids;
  for_each_run<kProbeRun>(context, count, count * kProbeWork,
                          ReadKeys{input, features, indexes, rows, absent});
}

void mark_absent(const Context& context, const KeyColumn& keys, const int64_t* tables,
                 const FeatureIndex* indexes, int64_t num_indexes, int64_t* marks) {
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t t = tables[keys.position(j)] >> 32;
    marks[j] = t >= 0 && t < num_indexes && row_in(indexes[t], keys[j]) == kAbsentId ? 1 : 0;
  });
}

}  // namespace tsg
