// A lookup in sharded hash tables: the asker's requests, and the owner's rows for them.
#include "exchange/key_requests.h"

#include <deque>

#include "core/limits.h"
#include "device/device.h"
#include "lookup/indexing.h"
#include "ops/keyed_input.h"
#include "ops/register.h"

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

std::vector<RequestRun> checked(const RequestRuns& found, size_t tables) {
  std::vector<RequestRun> runs = found.list();
  for (const RequestRun& run : runs) {
    require_count("a request's table", run.table, int64_t(tables) - 1);
  }
  return runs;
}

// Returns the input as ids for a route (see number_keys), a request for each entry, and each
// table's number of entries, as TableReport counts them. Checks the tables too, so that their
// errors are raised before any exchange.
std::tuple<Tensor, Tensor, Counts> number(const Tensors& matrices, const Tensors& indexes,
                                          const Counts& places, const std::vector<bool>& admits,
                                          const Tensors& states, const std::vector<double>& starts,
                                          const Counts& feature_indexes, const Tensor& ids,
                                          const OptionalTensor& offsets) {
  require(!matrices.empty(), "matrices is empty");
  Call call("the table", matrices[0]);
  FaultLog log(call, /*may_defer=*/false);
  const KeyedInput input(call, feature_indexes, std::ssize(admits), ids, offsets, log);
  HashTables hashed(call, {matrices, indexes, places, admits, states, starts}, log);
  hashed.read_facts(log);
  const Tensor numbers = call.empty(shape_of(ids), ScalarType::Long);
  const Tensor requests = call.empty({input.all_ids().size, 2}, ScalarType::Long);
  if (std::ranges::min(feature_indexes) < 0) {
    copy_indices(call, input.all_ids(), new_indices(numbers));
    zero_bytes(call, words_of(requests), requests.numel() * int64_t{sizeof(int64_t)});
  }
  Counts firsts{0};
  Counts entries(admits.size(), -1);
  for (int64_t i = 0; i < std::ssize(feature_indexes); ++i) {
    firsts.push_back(firsts.back() + input.column(i).size);
    if (const int64_t t = feature_indexes[i]; t >= 0) {
      entries[t] = larger<int64_t>(entries[t], 0) + input.column(i).size;
    }
  }
  int64_t* numbered = words_of(numbers);
  int64_t* listed = words_of(requests);
  for_each_job(
      call, std::ssize(feature_indexes),
      [&](int64_t i) { return 2 * input.column(i).size * kProbeWork; },
      [&](int64_t i) {
        if (const int64_t t = feature_indexes[i]; t >= 0) {
          number_keys(call, hashed.tables[t].index, input.column(i), firsts[i], t, numbered,
                      listed);
        }
      });
  return {numbers, requests, entries};
}

// Returns the requests for each tensor of `numbers`, which hold a route's keys, and `copies` copies
// of this rank's TableReports.
std::tuple<Tensors, Tensor> list_requests(const Tensor& requests, const Tensors& numbers,
                                          bool may_repeat, const Tensors& indexes,
                                          const std::vector<bool>& admits, const Counts& entries,
                                          int64_t copies) {
  Call call("requests", requests);
  auto* all = const_cast<int64_t*>(read_requests(call, "requests", requests));
  require_length("indexes", indexes.size(), 2 * admits.size());
  require_length("entries", entries.size(), admits.size());
  require_count("copies", copies, kMaxShards);
  const IndexLock lock(/*changes=*/false);
  std::vector<ReportSource> sources;
  for (int64_t t = 0; t < std::ssize(admits); ++t) {
    const int64_t* words = words_of_index(call, {"indexes", 2 * t}, indexes[2 * t]);
    sources.push_back({reinterpret_cast<const IndexFacts*>(words), entries[t], admits[t] ? 1 : 0});
  }
  Tensors taken;
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    const Indices own = call.index_vector({"numbers", i}, numbers[i]);
    require(own.size == 0 || requests.size(0) > 0, "requests is empty");
    taken.push_back(call.empty({own.size, 2}, ScalarType::Long));
    take_requests(call, all, requests.size(0), own, may_repeat, words_of(taken.back()));
  }
  const Tensor report = call.empty({copies, kReportWords * std::ssize(admits)}, ScalarType::Long);
  write_reports(call, sources, copies, reinterpret_cast<TableReport*>(words_of(report)));
  return {taken, report};
}

// How many of these requests, for the tables that are `wanted`, have keys without a row.
int64_t count_absent(Call& call, const std::vector<HashTable>& tables,
                     const std::vector<bool>& wanted, const Tensors& requests) {
  const auto absent = zeroed<int64_t>(call, 1);
  for (int64_t i = 0; i < std::ssize(requests); ++i) {
    const int64_t* words = read_requests(call, {"requests", i}, requests[i]);
    const auto rows = call.scratch<int32_t>(requests[i].numel());
    HostReads reads(call);
    const RequestRuns found(call, words, requests[i].size(0), reads);
    reads.finish();
    const auto runs = checked(found, tables.size());
    for_each_part(call, std::ssize(runs), [&](int64_t k) {
      if (const HashIndex& index = tables[runs[k].table].index; wanted[runs[k].table]) {
        find_rows(call, {index.slots(), index.facts.max_rows, std::nullopt}, runs[k].keys,
                  rows.get(), absent.get());
      }
    });
  }
  return read_value(call, absent.get());
}

// `reports` has a row for each rank, and `max_rows` is over all ranks. Returns three lists of
// tables, which are the same on every rank: tables on whose TableReport::conduct the ranks
// disagree, tables that some feature reads, and tables that may fill up. The fourth result counts
// this rank's requests that have no row in a table that may fill up.
std::tuple<Counts, Counts, Counts, int64_t> survey(const Tensors& indexes, const Counts& max_rows,
                                                   const Tensors& reports,
                                                   const Tensors& requests) {
  require(!indexes.empty(), "indexes is empty");
  require_length("indexes", indexes.size(), 2 * max_rows.size());
  Call call({"indexes", 0}, indexes[0]);
  const IndexLock lock(/*changes=*/false);
  const int64_t count = std::ssize(max_rows);
  std::vector<Indices> reported;
  int64_t num_reports = 0;
  for (int64_t i = 0; i < std::ssize(reports); ++i) {
    const Indices words = reported.emplace_back(call.indices({"reports", i}, reports[i]));
    require_type({"reports", i}, reports[i], ScalarType::Long);
    require(words.size % (count * kReportWords) == 0, Name("reports", i), " has ", words.size,
            " words, which are not those of ", count, " tables");
    num_reports += words.size / kReportWords;
  }
  std::vector<TableReport> all(num_reports);
  HostReads reads(call);
  TableReport* next = all.data();
  for (const Indices& words : reported) {
    reads.add(next, static_cast<const TableReport*>(words.data), words.size / kReportWords);
    next += words.size / kReportWords;
  }
  const std::vector<HashTable> tables = read_indexes(call, indexes, 2, &reads);
  Counts disputed;
  Counts read;
  Counts tight;
  std::vector<bool> is_tight(count);
  for (int64_t t = 0; t < smaller(count, std::ssize(all)); ++t) {
    int64_t room = max_rows[t];
    int64_t least_room = room;
    int64_t entries = 0;
    bool is_read = false;
    for (int64_t i = t; i < std::ssize(all); i += count) {
      room -= all[i].held;
      least_room = smaller(least_room, tables[t].index.facts.max_rows - all[i].held);
      entries += larger<int64_t>(all[i].entries, 0);
      is_read |= all[i].entries >= 0;
      disputed.insert(disputed.end(), all[i].conduct != all[t].conduct ? 1 : 0, t);
    }
    is_tight[t] = all[t].conduct % 2 != 0 && entries > smaller(room, least_room);
    read.insert(read.end(), is_read ? 1 : 0, t);
    tight.insert(tight.end(), is_tight[t] ? 1 : 0, t);
  }
  return {disputed, read, tight,
          tight.empty() ? 0 : count_absent(call, tables, is_tight, requests)};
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
  std::vector<const int64_t*> words;
  std::vector<Scratch<int32_t>> rows;
  std::deque<RequestRuns> runs;
  Tensors keys;
  for (int64_t i = 0; i < std::ssize(requests); ++i) {
    words.push_back(read_requests(call, {"requests", i}, requests[i]));
    rows.push_back(call.scratch<int32_t>(requests[i].numel()));
    keys.push_back(call.empty({requests[i].size(0)}, key_type));
    runs.emplace_back(call, words[i], requests[i].size(0), log.reads());
  }
  hashed.read_facts(log);
  std::vector<KeyRequest> columns;
  for (size_t i = 0; i < runs.size(); ++i) {
    for (const RequestRun& run : checked(runs[i], admits.size())) {
      columns.push_back({run.table, run.keys, rows[i].get(), words[i] + 1});
    }
  }
  // A table's clock advances even if this rank has received none of its keys.
  for (const int64_t t : read) {
    require_count("a table that is read", t, std::ssize(admits) - 1);
    columns.push_back({t, {}, nullptr});
  }
  Admission admission(call, hashed.tables, columns, is_trial);
  is_trial ? admission.undo() : admission.commit(/*may_defer=*/false);
  hashed.finish();
  for (size_t i = 0; i < keys.size(); ++i) {
    keys_of_rows(call, words[i], rows[i].get(), device_firsts.get(), new_indices(keys[i]));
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
