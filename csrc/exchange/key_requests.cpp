#include "exchange/key_requests.h"

#include <algorithm>

#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

// Counts matter only for admission, and for the entries that a full table turns away.
TSG_HOST_DEVICE bool needs_counts(const IndexFacts& facts) {
  return facts.min_count > 1 || facts.skips_when_full != 0;
}

struct Numbering {
  int64_t shards;
  int64_t* ids;
  int64_t* requests;

  struct Entry {
    int64_t number;
    int64_t position;  // in the ids
    int64_t key;
  };

  TSG_HOST_DEVICE void keep_id(Entry entry) const {
    ids[entry.position] = entry.key;
    requests[2 * entry.number] = requests[2 * entry.number + 1] = 0;
  }

  TSG_HOST_DEVICE void request(Entry entry, const IndexFacts& facts, int64_t table,
                               int64_t first_entry, int64_t count) const {
    const bool is_padding = facts.has_padding != 0 && entry.key == facts.padding_key;
    const int64_t owner = owner_of(entry.key, facts.lines, shards);
    ids[entry.position] = is_padding ? kSkippedId : first_entry * shards + owner;
    requests[2 * entry.number] = entry.key;
    requests[2 * entry.number + 1] = table << 32 | count;
  }
};

// A CPU numbers each feature alone, so that the set of its keys stays in the cache. The feature's
// entries start at number `first`.
void number_feature(const Context& context, const KeyColumn& keys, int64_t first,
                    KeyedFeature feature, Numbering out) {
  if (feature.facts == nullptr) {
    return for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
      out.keep_id({first + j, keys.position(j), keys[j]});
    });
  }
  const IndexFacts facts = read_value(context, feature.facts);
  const auto memory = context.scratch<int64_t>(2 * keys.size);
  int64_t* firsts = memory.get();
  int64_t* totals = needs_counts(facts) ? firsts + keys.size : nullptr;
  find_first_entries(context, keys, nullptr, firsts, totals);
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    out.request({first + j, keys.position(j), keys[j]}, facts, feature.table, first + firsts[j],
                totals != nullptr ? totals[j] : 1);
  });
}

// A GPU numbers all features at once, because the host knows neither their bounds nor their facts.
// Until the last kernel, each request holds a key and its feature.
void number_all(const Context& context, const StackInput& input,
                const std::vector<KeyedFeature>& listed, Numbering out) {
  const int64_t size = input.bags.num_ids;
  const int64_t count = std::ssize(listed);
  const auto on_device = upload(context, listed);
  const KeyedFeature* features = on_device.get();
  const auto memory = context.scratch<int64_t>(2 * size);
  int64_t* firsts = memory.get();
  int64_t* totals = firsts + size;
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t i = out.requests[2 * j + 1] = input.feature_of(j, count);
    out.requests[2 * j] = input.bags.ids[input.position_of(j, i, count)];
  });
  const KeyColumn keys{Indices(out.requests, 2 * size), 0, size, 2};
  find_first_entries(context, keys, nullptr, firsts, totals, out.requests + 1);
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t i = out.requests[2 * j + 1];
    const Numbering::Entry entry{j, input.position_of(j, i, count), keys[j]};
    if (i == count || features[i].facts == nullptr) {
      return out.keep_id(entry);
    }
    const IndexFacts& facts = *features[i].facts;
    out.request(entry, facts, features[i].table, firsts[j], needs_counts(facts) ? totals[j] : 1);
  });
}

using Start = RequestRuns::Start;

// `absent_before` may be null.
void find_runs(const Context& context, const int64_t* requests, int64_t size,
               const int64_t* absent_before, Start* found) {
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t table = requests[2 * j + 1] >> 32;
    if (j == 0 || table != requests[2 * j - 1] >> 32) {
      found[1 + atomic_add(&found->place, 1)] = {j << 32 | (table & KeySlot::kLowHalf),
                                                 absent_before != nullptr ? absent_before[j] : 0};
    }
    if (j == 0 && absent_before != nullptr) {
      found->absent_before = absent_before[size];
    }
  });
}

}  // namespace

void number_keys(const Context& context, const StackInput& input,
                 const std::vector<KeyedFeature>& features, int64_t shards, int64_t* ids,
                 int64_t* requests, int64_t* sizes) {
  const int64_t count = std::ssize(features);
  for_each(context, count, [=] TSG_HOST_DEVICE(int64_t i) {
    sizes[i] = input.bags.begin((i + 1) * input.batch) - input.bags.begin(i * input.batch);
  });
  const Numbering out{shards, ids, requests};
  if (waits_to_read()) {
    return number_all(context, input, features, out);
  }
  HostReads reads(context);
  const FeatureColumns columns(context, input, count, reads);
  reads.finish();
  for_each_job(
      context, count, [&](int64_t i) { return 2 * columns[i].size * kProbeWork; },
      [&](int64_t i) {
        number_feature(context, columns[i], input.bags.begin(i * input.batch), features[i], out);
      });
}

void take_requests(const Context& context, int64_t* requests, int64_t size, Indices numbers,
                   bool may_repeat, int64_t* out) {
  for_each(context, size > 0 ? numbers.size : 0, [=] TSG_HOST_DEVICE(int64_t j) {
    int64_t* request = requests + 2 * smaller<uint64_t>(numbers[j], size - 1);
    const int64_t word = atomic_read(request + 1);
    const int64_t uncounted = word & ~KeySlot::kLowHalf;
    const bool claims = may_repeat && word != uncounted;
    out[2 * j] = request[0];
    out[2 * j + 1] = claims ? atomic_replace(request + 1, word, uncounted) : word;
  });
}

RequestRuns::RequestRuns(const Context& context, const int64_t* requests, int64_t size,
                         const FeatureIndex* indexes, int64_t num_indexes, HostReads& reads)
    : context_(&context),
      words_(const_cast<int64_t*>(requests), 2 * size),
      found_(context.scratch<Start>(size + 1)),
      first_(1 + smaller<int64_t>(size, waits_to_read() ? 4096 : 0)) {
  if (waits_to_read() && size > 0) {
    absent_ = Selection(context, size);
    mark_absent(context, {words_, 0, size, 2}, requests + 1, indexes, num_indexes, absent_.marks());
    absent_.number();
  }
  zero_bytes(context, found_.get(), std::ssize(first_) * int64_t{sizeof(Start)});
  find_runs(context, requests, size, absent_.marks(), found_.get());
  reads.add(first_.data(), found_.get(), std::ssize(first_));
}

std::vector<RequestRun> RequestRuns::list() const {
  const auto [count, all_absent] = first_[0];
  std::vector<Start> starts(count);
  if (count < std::ssize(first_)) {
    std::copy_n(first_.begin() + 1, count, starts.begin());
  } else {
    copy_to_host(*context_, starts.data(), found_.get() + 1, count * int64_t{sizeof(Start)});
  }
  std::ranges::sort(starts, {}, &Start::place);
  starts.push_back({words_.size / 2 << 32, all_absent});
  std::vector<RequestRun> runs;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = starts[i].place >> 32;
    const KeyColumn keys{words_, 2 * begin, (starts[i + 1].place >> 32) - begin, 2};
    const int64_t absent = starts[i + 1].absent_before - starts[i].absent_before;
    runs.push_back({starts[i].place & KeySlot::kLowHalf, keys,
                    waits_to_read() ? std::optional(absent) : std::nullopt});
  }
  return runs;
}

void write_reports(const Context& context, const std::vector<ReportSource>& sources,
                   const std::vector<int64_t>& feature_tables, Indices sizes, const Fault* fault,
                   int64_t copies, TableReport* reports) {
  const int64_t tables = std::ssize(sources);
  const auto uploaded_sources = upload(context, sources);
  const auto uploaded_tables = upload(context, feature_tables);
  const auto zeros = zeroed<int64_t>(context, tables);
  const ReportSource* source_of = uploaded_sources.get();
  const int64_t* table_of = uploaded_tables.get();
  int64_t* entries = zeros.get();
  for_each(context, sizes.size, [=] TSG_HOST_DEVICE(int64_t i) {
    if (table_of[i] >= 0) {
      atomic_add(entries + table_of[i], sizes[i]);
    }
  });
  for_each(context, copies * tables, [=] TSG_HOST_DEVICE(int64_t i) {
    const ReportSource source = source_of[i % tables];
    const IndexFacts& facts = *source.facts;
    if (fault->claims != 0 ||
        (source.admits && facts.min_count > 1 && !facts.counts_within(source.counter_lines))) {
      reports[i] = {0, -1, TableReport::kFaulty};
      return;
    }
    reports[i] = {facts.end - facts.num_free, source.is_read ? entries[i % tables] : -1,
                  (source.admits ? 1 : 0) + (facts.skips_when_full != 0 ? 2 : 0)};
  });
}

void keys_of_rows(const Context& context, const int64_t* requests, const int32_t* rows,
                  const int64_t* first_keys, Indices keys) {
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t row = rows[2 * j];
    keys.set(j, row < 0 ? kAbsentId : first_keys[requests[2 * j + 1] >> 32] + row);
  });
}

}  // namespace tsg
