// How the keys of sharded hash tables travel to their owners.
//
// A request is two words: a key, and its table's number << 32 plus how often the key has occurred.
#pragma once

#include "device/host_reads.h"
#include "index/hash_index.h"

namespace tsg {

// Numbers one feature's keys as the ids of a sharded table: `shards` times the number of the key's
// first entry, plus its owner. Entries are numbered from `first`, and padding becomes kSkippedId.
// `requests` gets one for each number, of which only a key's first has a count.
void number_keys(const Context& context, const HashIndex& index, const KeyColumn& keys,
                 int64_t first, int64_t table, int64_t* ids, int64_t* requests);

// Copies the requests that have these numbers. If a number `may_repeat`, only one copy gets its
// count, which `requests` loses.
void take_requests(const Context& context, int64_t* requests, int64_t size, Indices numbers,
                   bool may_repeat, int64_t* out);

// Consecutive requests for one table.
struct RequestRun {
  int64_t table;
  KeyColumn keys;
};

// The runs of some requests. An asker's requests come feature by feature, so there are few.
class RequestRuns {
 public:
  RequestRuns(const Context& context, const int64_t* requests, int64_t size, HostReads& reads);

  // Call it once `reads` is finished. Only a very long list makes a GPU wait again.
  std::vector<RequestRun> list() const;

 private:
  const Context* context_;
  Indices words_;
  Scratch<int64_t> found_;      // the number of runs, and then each one's start << 32 | its table
  std::vector<int64_t> first_;  // the host's copy of the start of `found_`
};

// What each rank tells all others of a table, so that they see alike whether it may fill up.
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

// Writes each request's key among all the tables' rows, or kAbsentId. `rows` is at the positions of
// the requests' keys, and `first_keys` is on the device.
void keys_of_rows(const Context& context, const int64_t* requests, const int32_t* rows,
                  const int64_t* first_keys, Indices keys);

}  // namespace tsg
