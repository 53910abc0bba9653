#include "csr/csr_decode.h"

#include "device/checks.h"
#include "launch.h"
#include "lookup/group_by_id.h"

namespace tsg {
namespace {

// Part of a partition, short enough for one team.
struct Run {
  int64_t begin;
  int64_t end;
  int64_t first_entry;
  int64_t first_sample;
  int64_t first_id;
};

struct Extents {
  int64_t samples_per_core;
  int64_t rows_per_core;
};

std::vector<Run> parse_pointers(const Context& context, const CsrInput& input,
                                const Topology& topology, const Extents& extents) {
  constexpr int64_t kLongestRun = 1024;
  Indices used = input.row_pointers;
  used.size = topology.blocks() * topology.block_size();
  require(input.row_pointers.size >= used.size, "row_pointers has ", input.row_pointers.size,
          " elements, but ", topology.replicas, " replica(s) of ", topology.cores, " core(s) with ",
          topology.minibatches, " minibatch(es) need ", used.size);
  const std::vector<int64_t> pointers = download(context, used);
  const int64_t capacity =
      smaller(smaller(input.sample_ids.size, input.token_ids.size), input.num_gains);
  std::vector<Run> runs;
  int64_t begin = 0;
  int64_t entries = 0;
  for (int64_t i = 0; i < used.size; ++i) {
    const int64_t end = pointers[i];
    const int64_t shard = i % topology.block_size();
    if (shard >= topology.shards()) {
      require(end == begin, "row_pointers[", i, "] = ", end, ", but must be ", begin, " with ",
              topology.replicas, " replica(s) and num_sparsecores_per_device = ", topology.cores,
              ": was the input packed for another topology?");
      continue;
    }
    require(end >= begin, "row_pointers[", i, "] = ", end, " is below ", begin,
            ", where its partition starts");
    require(end == begin || end <= capacity, "row_pointers[", i, "] = ", end, " is past the ",
            capacity, " elements of the shortest of sorted_sample_ids, sorted_token_ids and ",
            "sorted_gains");
    const int64_t core = i / topology.block_size() / topology.minibatches;
    for (int64_t first = begin; first < end; first += kLongestRun) {
      runs.push_back({first, smaller(end, first + kLongestRun), entries + first - begin,
                      core * extents.samples_per_core, shard * extents.rows_per_core});
    }
    entries += end - begin;
    begin = align_csr(end);
  }
  return runs;
}

// Returns the first position that holds a bad sample or token, or -1.
template <class S>
int64_t copy_entries(const Context& context, const CsrInput& input, const std::vector<Run>& runs,
                     const Extents& extents, const CsrEntries& entries) {
  const auto run_memory = upload(context, runs);
  const auto fault_memory = zeroed<int64_t>(context, 1);
  const Run* on_device = run_memory.get();
  int64_t* fault = fault_memory.get();
  int64_t* ids = entries.ids.get();
  int32_t* samples = entries.samples.get();
  auto* gains = static_cast<S*>(entries.gains.get());
  const int64_t work = 4 * entries.bags.num_ids;
  for_each_row(context, std::ssize(runs), work, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const Run run = on_device[i];
    for (const int64_t j : team.share(run.begin, run.end)) {
      const int64_t sample = input.sample_ids[j];
      const int64_t token = input.token_ids[j];
      if (uint64_t(sample) >= uint64_t(extents.samples_per_core) ||
          uint64_t(token) >= uint64_t(extents.rows_per_core)) {
        atomic_max(fault, INT64_MAX - j);
        return;
      }
      const int64_t entry = run.first_entry + j - run.begin;
      ids[entry] = run.first_id + token;
      samples[entry] = static_cast<int32_t>(run.first_sample + sample);
      gains[entry] = static_cast<const S*>(input.gains)[j];
    }
  });
  const int64_t found = read_value(context, fault);
  return found == 0 ? -1 : INT64_MAX - found;
}

void require_below(const Context& context, const char* name, Indices values, int64_t position,
                   int64_t limit, const char* limit_name) {
  const int64_t value = read_index(context, values, position);
  if (value < 0 || value >= limit) {
    fail_out_of_range(name, position, value, limit, limit_name);
  }
}

template <class S>
void permute_entries(const Context& context, const Bags& entries, Indices order, Indices ids,
                     S* gains) {
  for_each(context, ids.size, [=] TSG_HOST_DEVICE(int64_t j) {
    ids.set(j, entries.ids[order[j]]);
    gains[j] = entries.weight<S>(order[j]);
  });
}

}  // namespace

CsrEntries decode_csr(const Context& context, const CsrInput& input, const Topology& topology,
                      int64_t samples, int64_t table_rows) {
  require(samples >= 0 && samples < kMaxIds, "the number of samples, input_size, is ", samples,
          ", but must be in [0, ", kMaxIds, ")");
  require(table_rows >= 0 && table_rows <= kMaxRows / topology.replicas,
          "the number of table rows is ", table_rows, ", but must be in [0, ",
          kMaxRows / topology.replicas, "]");
  const Extents extents{topology.per_core("the number of samples", samples),
                        topology.per_core("the number of table rows", table_rows)};
  const std::vector<Run> runs = parse_pointers(context, input, topology, extents);
  const int64_t count =
      runs.empty() ? 0 : runs.back().first_entry + runs.back().end - runs.back().begin;
  CsrEntries entries{{},
                     context.scratch<int64_t>(count),
                     context.scratch<int32_t>(count),
                     context.allocate(count, sum_bytes(input.dtype))};
  entries.bags.num_bags = samples;
  entries.bags.num_ids = count;
  entries.bags.ids = Indices(entries.ids.get(), count);
  entries.bags.bag_of_entry = Indices(entries.samples.get(), count);
  entries.bags.weights = entries.gains.get();
  const int64_t bad = with_sum_type(input.dtype, [&]<class S>() {
    return copy_entries<S>(context, input, runs, extents, entries);
  });
  if (bad >= 0) {
    require_below(context, "sorted_sample_ids", input.sample_ids, bad, extents.samples_per_core,
                  "one core's samples");
    fail_out_of_range("sorted_token_ids", bad, read_index(context, input.token_ids, bad),
                      extents.rows_per_core, "one core's rows");
  }
  return entries;
}

void order_by_sample(const Context& context, const Bags& entries, DType dtype, Indices ids,
                     Indices offsets, void* gains) {
  const Groups groups = group_by_id(
      context, single_entry_bags(entries.num_ids, entries.bag_of_entry), entries.num_bags, dtype);
  const Bags by_sample = groups.bags;
  const Indices samples = groups.distinct_ids;
  const int64_t* live = groups.live_bags;
  for_each(context, offsets.size, [=] TSG_HOST_DEVICE(int64_t sample) {
    const auto reached = [&](int64_t group) { return samples[group] >= sample; };
    offsets.set(sample, by_sample.begin(first_reaching(live ? *live : samples.size, reached)));
  });
  with_sum_type(dtype, [&]<class S>() {
    permute_entries(context, entries, by_sample.ids, ids, static_cast<S*>(gains));
  });
}

}  // namespace tsg
