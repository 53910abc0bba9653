// A lookup in sharded hash tables: the asker's requests, and the owner's rows for them.
#include "exchange/key_requests.h"

#include <deque>

#include "core/limits.h"
#include "device/device.h"
#include "lookup/indexing.h"
#include "ops/hash_arguments.h"
#include "ops/register.h"
#include "ops/stack_arguments.h"

namespace tsg {
namespace {

using Counts = std::vector<int64_t>;

constexpr int64_t kReportWords = sizeof(TableReport) / sizeof(int64_t);

int64_t* words_of(const Tensor& made) {
  return static_cast<int64_t*>(made.mutable_data_ptr());
}

const int64_t* read_requests(Call& call, Name name, const Tensor& requests) {
  const Indices words = call.indices(name, requests);
  require_type(name, requests, ScalarType::Long);
  require_dims(name, requests, 2);
  require_shape(name, requests, {requests.size(0), 2});
  return static_cast<const int64_t*>(words.data);
}

// The requests that an owner has, in runs for one table each.
class ReceivedRequests {
 public:
  // `indexes` has each table's index, and then its counters. The caller must hold an IndexLock.
  ReceivedRequests(Call& call, const Tensors& indexes, const Tensors& requests, HostReads& reads)
      : tables_(std::ssize(indexes) / 2) {
    std::vector<FeatureIndex> listed;
    for (int64_t t = 0; waits_to_read() && t < tables_; ++t) {
      int64_t* own = words_of_index(call, {"indexes", 2 * t}, indexes[2 * t]);
      listed.push_back(FeatureIndex::of(own, rows_of_index(indexes[2 * t].numel())));
    }
    const auto on_device = upload(call, listed);
    for (int64_t i = 0; i < std::ssize(requests); ++i) {
      words.push_back(read_requests(call, {"requests", i}, requests[i]));
      rows.push_back(call.scratch<int32_t>(requests[i].numel()));
      runs_.emplace_back(call, words[i], requests[i].size(0), on_device.get(), tables_, reads);
    }
  }

  // Call this once `reads` is finished.
  std::vector<KeyRequest> list() const {
    std::vector<KeyRequest> all;
    for (size_t i = 0; i < runs_.size(); ++i) {
      for (const RequestRun& run : runs_[i].list()) {
        require_count("a request's table", run.table, tables_ - 1);
        all.push_back({run.table, run.keys, rows[i].get(), words[i] + 1, run.absent});
      }
    }
    return all;
  }

  // For each tensor of requests.
  std::vector<const int64_t*> words;
  std::vector<Scratch<int32_t>> rows;

 private:
  int64_t tables_;
  std::deque<RequestRuns> runs_;
};

// Returns the ids, the requests and the sizes of number_keys. Index i is that of table
// `first_table + i`. A GPU repairs bad offsets and goes on, as the route will raise for them.
std::tuple<Tensor, Tensor, Tensor> number(const Tensors& indexes, const Counts& feature_indexes,
                                          int64_t first_table, int64_t shards, const Tensor& ids,
                                          const OptionalTensor& offsets) {
  require(!indexes.empty(), "indexes is empty");
  require(!feature_indexes.empty(), "feature_indexes is empty, but must name at least one feature");
  require_tables("feature_indexes", feature_indexes, std::ssize(indexes));
  require_count("first_table", first_table, kMaxParts);
  require_shards(shards);
  Call call("the table", indexes[0]);
  const FaultLog unread(call, /*may_defer=*/false);
  Checks checks(call);
  const StackInput input = StackArguments{ids, offsets, std::nullopt}.read(
      call, std::ssize(feature_indexes), DType::kFloat32, checks, unread.record());
  const IndexLock lock(/*changes=*/false);
  std::vector<const IndexFacts*> facts(indexes.size());
  for (int64_t t = 0; t < std::ssize(indexes); ++t) {
    facts[t] = reinterpret_cast<IndexFacts*>(words_of_index(call, {"indexes", t}, indexes[t]));
  }
  std::vector<KeyedFeature> features;
  features.reserve(feature_indexes.size());
  for (const int64_t t : feature_indexes) {
    features.push_back(t < 0 ? KeyedFeature{} : KeyedFeature{facts[t], first_table + t});
  }
  const Tensor numbers = call.empty(shape_of(ids), ScalarType::Long);
  const Tensor requests = call.empty({input.bags.num_ids, 2}, ScalarType::Long);
  const Tensor sizes = call.empty({std::ssize(features)}, ScalarType::Long);
  number_keys(call, input, features, shards, words_of(numbers), words_of(requests),
              words_of(sizes));
  return {numbers, requests, sizes};
}

// Returns the requests for each tensor of `numbers`, which hold a route's keys, and `copies` copies
// of this rank's TableReports. A table that fails its checks is reported, not raised, which spares
// a GPU the wait. `resolve` raises the error.
std::tuple<Tensors, Tensor> list_requests(const Tensors& matrices, const Tensors& indexes,
                                          const Counts& places, const std::vector<bool>& admits,
                                          const Tensors& states, const std::vector<double>& starts,
                                          const Tensor& requests, const Tensors& numbers,
                                          bool may_repeat, const Counts& feature_tables,
                                          const Tensor& sizes, int64_t copies) {
  Call call("requests", requests);
  auto* all = const_cast<int64_t*>(read_requests(call, "requests", requests));
  require_tables("feature_tables", feature_tables, std::ssize(admits));
  const Indices entries = call.index_vector("sizes", sizes);
  require_shape("sizes", sizes, {std::ssize(feature_tables)});
  require_count("copies", copies, kMaxShards);
  FaultLog log(call, /*may_defer=*/false);
  const HashTables hashed(call, {matrices, indexes, places, admits, states, starts}, log);
  std::vector<ReportSource> sources;
  for (int64_t t = 0; t < std::ssize(admits); ++t) {
    const Tensor& counters = indexes[2 * t + 1];
    sources.push_back({reinterpret_cast<const IndexFacts*>(hashed.tables[t].index.words),
                       counters.defined() ? counters.numel() / kWordsPerCounterLine : 0, admits[t],
                       /*is_read=*/false});
  }
  for (const int64_t t : feature_tables) {
    if (t >= 0) {
      sources[t].is_read = true;
    }
  }
  Tensors taken;
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    const Indices own = call.index_vector({"numbers", i}, numbers[i]);
    require(own.size == 0 || requests.size(0) > 0, "requests is empty");
    taken.push_back(call.empty({own.size, 2}, ScalarType::Long));
    take_requests(call, all, requests.size(0), own, may_repeat, words_of(taken.back()));
  }
  const Tensor report = call.empty({copies, kReportWords * std::ssize(admits)}, ScalarType::Long);
  write_reports(call, sources, feature_tables, entries, log.record(), copies,
                reinterpret_cast<TableReport*>(words_of(report)));
  return {taken, report};
}

// How many of these requests, for the tables that are `wanted`, have keys without a row.
int64_t count_absent(Call& call, const Tensors& indexes, const std::vector<bool>& wanted,
                     const Tensors& requests) {
  const IndexLock lock(/*changes=*/false);
  HostReads reads(call);
  const ReceivedRequests received(call, indexes, requests, reads);
  const std::vector<HashTable> tables = read_indexes(call, indexes, 2, &reads);
  int64_t absent = 0;
  for (const KeyRequest& request : received.list()) {
    const HashIndex& index = tables[request.table].index;
    if (wanted[request.table] && request.absent) {
      absent += *request.absent;
    } else if (wanted[request.table]) {
      find_rows(call, {index.slots(), index.facts.max_rows, std::nullopt}, request.keys,
                request.rows, &absent);
    }
  }
  return absent;
}

// Reports usually arrive on the CPU, whatever the tables' device, and then cost no wait.
std::vector<TableReport> read_reports(const Call& call, const Tensor& reports, int64_t tables) {
  require_type("reports", reports, ScalarType::Long);
  reports.is_cpu() ? require_storage("reports", reports) : call.require_usable("reports", reports);
  const int64_t words = reports.numel();
  require(words % (tables * kReportWords) == 0, "reports has ", words,
          " words, which are not those of ", tables, " tables");
  require(reports.is_contiguous(), "reports is not contiguous");
  std::vector<TableReport> all(words / kReportWords);
  const auto* source = static_cast<const TableReport*>(reports.const_data_ptr());
  if (reports.is_cpu()) {
    std::copy_n(source, all.size(), all.begin());
  } else {
    copy_to_host(call, all.data(), source, words * int64_t{sizeof(int64_t)});
  }
  return all;
}

// `reports` has a row for each rank, and `max_rows` is over all ranks. Returns three lists of
// tables, which are the same on every rank: tables that are faulty or on whose TableReport::conduct
// the ranks disagree, tables that some feature reads, and tables that may fill up. The fourth
// result counts this rank's requests that have no row in a table that may fill up.
std::tuple<Counts, Counts, Counts, int64_t> survey(const Tensors& indexes, const Counts& max_rows,
                                                   const Tensor& reports, const Tensors& requests) {
  require(!indexes.empty(), "indexes is empty");
  require_length("indexes", indexes.size(), 2 * max_rows.size());
  Call call({"indexes", 0}, indexes[0]);
  const int64_t count = std::ssize(max_rows);
  const std::vector<TableReport> all = read_reports(call, reports, count);
  Counts disputed;
  Counts read;
  Counts tight;
  std::vector<bool> is_tight(count);
  for (int64_t t = 0; t < smaller(count, std::ssize(all)); ++t) {
    words_of_index(call, {"indexes", 2 * t}, indexes[2 * t]);
    const int64_t own_rows = rows_of_index(indexes[2 * t].numel());
    int64_t room = max_rows[t];
    int64_t least_room = room;
    int64_t entries = 0;
    bool is_read = false;
    bool is_disputed = all[t].conduct == TableReport::kFaulty;
    for (int64_t i = t; i < std::ssize(all); i += count) {
      room -= all[i].held;
      least_room = smaller(least_room, own_rows - all[i].held);
      entries += larger<int64_t>(all[i].entries, 0);
      is_read |= all[i].entries >= 0;
      is_disputed |= all[i].conduct != all[t].conduct;
    }
    is_tight[t] = all[t].conduct % 2 == 1 && entries > smaller(room, least_room);
    disputed.insert(disputed.end(), is_disputed ? 1 : 0, t);
    read.insert(read.end(), is_read ? 1 : 0, t);
    tight.insert(tight.end(), is_tight[t] ? 1 : 0, t);
  }
  const bool needs_count = disputed.empty() && !tight.empty();
  return {disputed, read, tight, needs_count ? count_absent(call, indexes, is_tight, requests) : 0};
}

// Gives keys rows, in one training lookup of each table that is `read`. Returns each request's key
// among all the tables' rows, of `key_type`. A trial changes nothing, and also returns the keys of
// each table that would need rows.
std::tuple<Tensors, Tensors> resolve(const Tensors& matrices, const Tensors& indexes,
                                     const Counts& places, const std::vector<bool>& admits,
                                     const Tensors& states, const std::vector<double>& starts,
                                     const Tensors& requests, const Counts& read,
                                     const Counts& first_keys, const Counts& quotas,
                                     ScalarType key_type, bool is_trial) {
  require(!matrices.empty(), "matrices is empty");
  Call call("the table", matrices[0]);
  require_length("first_keys", first_keys.size(), matrices.size());
  require_length("quotas", quotas.size(), admits.size());
  require(key_type == ScalarType::Int || key_type == ScalarType::Long, "key_type is no index type");
  FaultLog log(call, /*may_defer=*/false);
  HashTables hashed(call, {matrices, indexes, places, admits, states, starts}, log);
  Counts firsts;
  for (int64_t t = 0; t < std::ssize(admits); ++t) {
    require_count({"quotas", t}, hashed.tables[t].quota = quotas[t], kMaxIds);
    firsts.push_back(first_keys[places[kPlaceFields * t]] + places[kPlaceFields * t + 1]);
  }
  const auto device_firsts = upload(call, firsts);
  const ReceivedRequests received(call, indexes, requests, log.reads());
  Tensors keys;
  for (const Tensor& each : requests) {
    keys.push_back(call.empty({each.size(0)}, key_type));
  }
  hashed.read_facts(log);
  std::vector<KeyRequest> columns = received.list();
  // A table's clock advances even if this rank has received none of its keys.
  for (const int64_t t : read) {
    require_count("a table that is read", t, std::ssize(admits) - 1);
    columns.push_back({t, {}, nullptr, nullptr, 0});
  }
  Admission admission(call, hashed.tables, columns, is_trial);
  is_trial ? admission.undo() : admission.commit(/*may_defer=*/false);
  hashed.finish();
  for (size_t i = 0; i < keys.size(); ++i) {
    keys_of_rows(call, received.words[i], received.rows[i].get(), device_firsts.get(),
                 new_indices(keys[i]));
  }
  Tensors new_keys;
  for (int64_t t = 0; is_trial && t < std::ssize(admits); ++t) {
    const Indices own = admission.new_keys(t);
    copy_indices(call, own,
                 new_indices(new_keys.emplace_back(call.empty({own.size}, ScalarType::Long))));
  }
  return {keys, new_keys};
}

}  // namespace

TSG_KERNELS(library) {
  implement<number>(library, "_number_keys", "a sharded lookup");
  implement<list_requests>(library, "_list_requests_", "a sharded lookup");
  implement<survey>(library, "_survey_tables", "a sharded lookup");
  implement<resolve>(library, "_resolve_requests_", "a sharded lookup");
}

}  // namespace tsg
