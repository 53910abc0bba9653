#include "csr/csr_encode.h"

#include "launch.h"
#include "lookup/bag_gains.h"

namespace tsg {
namespace {

using Placement = CsrEncoder::Placement;

// Gives an id of one feature the key partition * rows_per_core + token.
struct KeyMaker {
  Topology topology;
  int64_t rows_per_core;
  int64_t first_token;
  int64_t rotation;
  uint8_t minibatch_of_bucket[kCsrBuckets];

  TSG_HOST_DEVICE int64_t operator()(int64_t core, int64_t id) const {
    const int64_t shards = topology.shards();
    const int64_t row = quotient(id, shards);
    const int64_t rotated = id - row * shards + rotation;
    const int64_t shard = rotated < shards ? rotated : rotated - shards;
    const int64_t token = first_token + row;
    int64_t block = core;
    if (topology.minibatches > 1) {
      const int64_t bucket_width = divide_up(rows_per_core * shards, kCsrBuckets);
      block = core * topology.minibatches +
              minibatch_of_bucket[(token * shards + shard) / bucket_width];
    }
    return (block * shards + shard) * rows_per_core + token;
  }
};

struct Entries {
  int64_t* keys;
  int32_t* samples;
  float* gains;
};

void list_entries(const Context& context, const Bags& unscaled, const KeyMaker& make_key,
                  int64_t first_sample, int64_t samples_per_core, const Entries& out) {
  Bags bags = unscaled;
  const auto scales = attach_scales(context, bags, DType::kFloat32);
  for_each_row(
      context, bags.num_bags, 8 * bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
        const int64_t core = bag / samples_per_core;
        const auto scale = bags.scale<float>(bag);
        for (const int64_t j : team.share(bags.begin(bag), bags.end(bag))) {
          out.keys[j] = make_key(core, bags.ids[j]);
          out.samples[j] = static_cast<int32_t>(first_sample + bag - core * samples_per_core);
          out.gains[j] = bags.weight<float>(j) * scale;
        }
      });
}

// Numbers the entries of the output. Repeats of a token within a sample are adjacent after
// grouping, and merge into one entry.
void rank_entries(const Context& context, const Bags& grouped, int64_t* ranks) {
  const auto* samples = static_cast<const int32_t*>(grouped.ids.data);
  for_each(context, grouped.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    ranks[j] = j > 0 && samples[j] != samples[j - 1] ? 1 : 0;
  });
  for_each(context, grouped.num_bags + 1,
           [=] TSG_HOST_DEVICE(int64_t group) { ranks[grouped.begin(group)] = 1; });
  exclusive_scan(context, ranks, grouped.num_ids + 1);
}

std::vector<int64_t> first_ranks(const Context& context, const Groups& groups, const int64_t* ranks,
                                 int64_t partitions, int64_t rows_per_core) {
  const auto memory = context.scratch<int64_t>(partitions + 1);
  int64_t* firsts = memory.get();
  const Bags grouped = groups.bags;
  const Indices keys = groups.distinct_ids;
  for_each(context, partitions + 1, [=] TSG_HOST_DEVICE(int64_t partition) {
    const auto reached = [&](int64_t group) { return keys[group] >= partition * rows_per_core; };
    firsts[partition] = ranks[grouped.begin(first_reaching(keys.size, reached))];
  });
  return download(context, Indices(firsts, partitions + 1));
}

struct Arrays {
  int32_t* sample_ids;
  int32_t* token_ids;
  float* gains;
};

void write_entries(const Context& context, const Groups& groups, const int64_t* ranks,
                   const Placement* placements, int64_t rows_per_core, const Arrays& out) {
  const Bags grouped = groups.bags;
  const Indices keys = groups.distinct_ids;
  const auto* samples = static_cast<const int32_t*>(grouped.ids.data);
  const auto* gains = static_cast<const float*>(grouped.weights);
  for_each_row(
      context, keys.size, 4 * grouped.num_ids, [=] TSG_HOST_DEVICE(int64_t group, Team team) {
        const int64_t partition = keys[group] / rows_per_core;
        const auto token = static_cast<int32_t>(keys[group] - partition * rows_per_core);
        const int64_t shift = placements[partition].begin - placements[partition].first_rank;
        const int64_t end = grouped.end(group);
        for (const int64_t j : team.share(grouped.begin(group), end)) {
          if (ranks[j + 1] == ranks[j]) {
            continue;
          }
          float gain = gains[j];
          for (int64_t repeat = j + 1; repeat < end && samples[repeat] == samples[j]; ++repeat) {
            gain += gains[repeat];
          }
          out.sample_ids[ranks[j] + shift] = samples[j];
          out.token_ids[ranks[j] + shift] = token;
          out.gains[ranks[j] + shift] = gain;
        }
      });
}

void fill_gaps(const Context& context, const Placement* placements, int64_t partitions,
               const Arrays& out) {
  for_each(context, partitions, [=] TSG_HOST_DEVICE(int64_t partition) {
    for (int64_t j = placements[partition].end; j % kCsrAlignment != 0; ++j) {
      out.sample_ids[j] = out.token_ids[j] = INT32_MAX;
      out.gains[j] = static_cast<float>(INT32_MAX);
    }
  });
}

Groups group_entries(const Context& context, KeyMaker make_key,
                     const std::vector<int64_t>& first_tokens,
                     const std::vector<CsrFeature>& features) {
  const Topology& topology = make_key.topology;
  Bags all;
  for (const CsrFeature& feature : features) {
    all.num_ids += feature.bags.num_ids;
  }
  require(all.num_ids <= kMaxIds, "the features have ", all.num_ids,
          " ids, which is past the limit of ", kMaxIds, " for one call; use smaller batches");
  const auto keys = context.scratch<int64_t>(all.num_ids);
  const auto samples = context.scratch<int32_t>(all.num_ids);
  const auto gains = context.scratch<float>(all.num_ids);
  int64_t listed = 0;
  for (const auto& [bags, table] : features) {
    const int64_t per_core = topology.per_core("the number of samples", bags.num_bags);
    require(all.num_bags + per_core <= kMaxIds, "the features have more than ", kMaxIds,
            " samples; use smaller batches");
    make_key.first_token = first_tokens[table];
    make_key.rotation = table * topology.cores % topology.shards();
    list_entries(context, bags, make_key, all.num_bags, per_core,
                 {keys.get() + listed, samples.get() + listed, gains.get() + listed});
    listed += bags.num_ids;
    all.num_bags += per_core;
  }
  all.ids = Indices(keys.get(), listed);
  all.bag_of_entry = Indices(samples.get(), listed);
  all.weights = gains.get();
  const int64_t partitions = topology.blocks() * topology.shards();
  return group_by_id(context, all, partitions * make_key.rows_per_core, DType::kFloat32);
}

}  // namespace

CsrEncoder::CsrEncoder(const Context& context, const Topology& topology,
                       const std::vector<int64_t>& table_rows, const std::vector<int64_t>& cuts,
                       const std::vector<CsrFeature>& features)
    : context_(&context) {
  const int64_t shards = topology.shards();
  const int64_t partitions = topology.blocks() * shards;
  std::vector<int64_t> first_tokens;
  for (const int64_t rows : table_rows) {
    first_tokens.push_back(rows_per_core_);
    rows_per_core_ += align_csr(divide_up(rows, shards));
    const int64_t limit = smaller<int64_t>(INT32_MAX, kMaxRows / partitions);
    require(rows_per_core_ <= limit, "the tables need at least ", rows_per_core_,
            " rows a core, which is past the limit of ", limit,
            " for this topology; stack fewer or smaller tables");
  }
  KeyMaker make_key{topology, rows_per_core_, 0, 0, {}};
  for (const int64_t cut : cuts) {
    for (int64_t bucket = cut; bucket < kCsrBuckets; ++bucket) {
      ++make_key.minibatch_of_bucket[bucket];
    }
  }
  groups_ = group_entries(context, make_key, first_tokens, features);
  groups_.settle_count(context);
  ranks_ = context.scratch<int64_t>(groups_.bags.num_ids + 1);
  rank_entries(context, groups_.bags, ranks_.get());

  const auto firsts = first_ranks(context, groups_, ranks_.get(), partitions, rows_per_core_);
  for (int64_t partition = 0; partition < partitions; ++partition) {
    const int64_t end = length_ + firsts[partition + 1] - firsts[partition];
    placements_.push_back({firsts[partition], length_, end});
    length_ = align_csr(end);
    require(length_ <= kMaxIds, "the partitions need more than ", kMaxIds,
            " positions; use smaller batches");
    row_pointers_.push_back(static_cast<int32_t>(end));
    if ((partition + 1) % shards == 0) {
      row_pointers_.resize(align_csr(std::ssize(row_pointers_)), static_cast<int32_t>(length_));
    }
  }
}

void CsrEncoder::write(int32_t* sample_ids, int32_t* token_ids, float* gains) const {
  const auto placements = upload(*context_, placements_);
  const Arrays out{sample_ids, token_ids, gains};
  write_entries(*context_, groups_, ranks_.get(), placements.get(), rows_per_core_, out);
  fill_gaps(*context_, placements.get(), std::ssize(placements_), out);
}

}  // namespace tsg
