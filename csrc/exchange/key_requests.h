// How the keys of sharded hash tables travel to their owners.
//
// A request is two words: a key, and its table's number << 32 plus how often the key has occurred.
#pragma once

#include "device/host_reads.h"
#include "index/hash_index.h"

namespace tsg {

// Turns one feature's keys into ids that a Route can take. Entries are numbered from `first`. A
// key's id is `shards` times the number of its first entry, plus its owner, and padding becomes
// kSkippedId. `requests` gets a request for each entry, of which only a key's first has a valid
// count.
void number_keys(const Context& context, const HashIndex& index, const KeyColumn& keys,
                 int64_t first, int64_t table, int64_t* ids, int64_t* requests);

// Copies the requests with the given `numbers` to `out`. If a number `may_repeat`, only one copy
// gets the count, which is then cleared in `requests`, so that no occurrence is counted twice.
void take_requests(const Context& context, int64_t* requests, int64_t size, Indices numbers,
                   bool may_repeat, int64_t* out);

// Consecutive requests for one table.
struct RequestRun {
  int64_t table;
  KeyColumn keys;
};

// Splits requests into runs for one table each. A rank sends its requests feature by feature, so
// there are few runs.
class RequestRuns {
 public:
  RequestRuns(const Context& context, const int64_t* requests, int64_t size, HostReads& reads);

  // Returns the runs in order, once `reads` is finished. Only a very long list waits for a GPU
  // again.
  std::vector<RequestRun> list() const;

 private:
  const Context* context_;
  Indices words_;
  Scratch<int64_t> found_;      // the number of runs, and then each one's start << 32 | its table
  std::vector<int64_t> first_;  // the host's copy of the start of `found_`
};

// What each rank tells all others about a table, so that they agree on whether it may fill up.
struct TableReport {
  int64_t held;
  int64_t entries;  // of this rank's input, or -1 if no feature reads the table
  int64_t conduct;  // whether it admits keys, plus 2 if it skips them when it is full
};

struct ReportSource {
  const IndexFacts* facts;  // on the device
  int64_t entries;
  int64_t admits;
};

// Writes the reports on all the tables, `copies` times over.
void write_reports(const Context& context, const std::vector<ReportSource>& sources, int64_t copies,
                   TableReport* reports);

// Writes each request's row, numbered across all the tables, or kAbsentId. `rows[2 * j]` is request
// j's row in its own table. `first_keys`, on the device, has the number of each table's first row.
void keys_of_rows(const Context& context, const int64_t* requests, const int32_t* rows,
                  const int64_t* first_keys, Indices keys);

}  // namespace tsg
