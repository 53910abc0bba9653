// How the keys of sharded hash tables travel to their owners.
//
// A request is two words: a key, and its table's number << 32 plus how often the key has occurred.
#pragma once

#include "device/faults.h"
#include "index/read_keys.h"
#include "index/selection.h"

namespace tsg {

// The hash table of one feature. A feature of plain ids has no facts.
struct KeyedFeature {
  const IndexFacts* facts = nullptr;  // on the device, and not checked yet
  int64_t table = 0;
};

// Turns a stack's keys into `ids` that a Route can take, without waiting for a GPU. Entries are
// numbered feature by feature. A key's id is `shards` times the number of its first entry in its
// feature, plus its owner. Padding becomes kSkippedId, and plain ids stay as they are.
//
// `requests` gets a request for each entry, of which only a key's first has a valid count. `sizes`
// gets each feature's number of entries.
void number_keys(const Context& context, const StackInput& input,
                 const std::vector<KeyedFeature>& features, int64_t shards, int64_t* ids,
                 int64_t* requests, int64_t* sizes);

// Copies the requests with the given `numbers` to `out`. If a number `may_repeat`, only one copy
// gets the count, which is then cleared in `requests`, so that no occurrence is counted twice.
void take_requests(const Context& context, int64_t* requests, int64_t size, Indices numbers,
                   bool may_repeat, int64_t* out);

// Consecutive requests for one table.
struct RequestRun {
  int64_t table;
  KeyColumn keys;
  std::optional<int64_t> absent;  // the keys without a row. Only a GPU counts them beforehand
};

// Splits requests into runs for one table each. A rank sends its requests feature by feature, so
// there are few runs.
class RequestRuns {
 public:
  // A GPU also looks the keys up in `indexes`, which are on the device, so that admitting the new
  // ones needs no further wait.
  RequestRuns(const Context& context, const int64_t* requests, int64_t size,
              const FeatureIndex* indexes, int64_t num_indexes, HostReads& reads);
  RequestRuns(const RequestRuns&) = delete;
  RequestRuns& operator=(const RequestRuns&) = delete;

  // Returns the runs in order, once `reads` is finished. Only a very long list waits for a GPU
  // again.
  std::vector<RequestRun> list() const;

  struct Start {
    int64_t place;  // the run's first request << 32 | its table
    int64_t absent_before;
  };

 private:
  const Context* context_;
  Indices words_;
  Selection absent_;
  // Element 0 has the number of runs and of absent keys. The runs' starts follow, in any order.
  Scratch<Start> found_;
  std::vector<Start> first_;  // the host's copy of the start of `found_`
};

// What each rank tells all others about a table, so that they agree on whether it may fill up.
struct TableReport {
  int64_t held;
  int64_t entries;  // of this rank's input, or -1 if no feature reads the table
  // Whether it admits keys, plus 2 if it skips them when it is full. Or kFaulty, if this rank's
  // tables have failed their checks.
  int64_t conduct;

  static constexpr int64_t kFaulty = -1;
};

struct ReportSource {
  const IndexFacts* facts;  // on the device
  int64_t counter_lines;
  bool admits;
  bool is_read;
};

// Writes the reports on all the tables, `copies` times over. `sizes`, on the device, has the
// entries of the features that read `feature_tables`, where -1 is no table. `fault` is the checks'
// record.
void write_reports(const Context& context, const std::vector<ReportSource>& sources,
                   const std::vector<int64_t>& feature_tables, Indices sizes, const Fault* fault,
                   int64_t copies, TableReport* reports);

// Writes each request's row, numbered across all the tables, or kAbsentId. `rows[2 * j]` is request
// j's row in its own table. `first_keys`, on the device, has the number of each table's first row.
void keys_of_rows(const Context& context, const int64_t* requests, const int32_t* rows,
                  const int64_t* first_keys, Indices keys);

}  // namespace tsg
