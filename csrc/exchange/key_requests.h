// How the keys of sharded hash tables travel to their owners.
//
// A request is two words: a key, and its table's number << 32 plus how often the key has occurred.
#pragma once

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

// An asker's requests come feature by feature, so there are few runs. On CUDA this waits.
std::vector<RequestRun> find_runs(const Context& context, const int64_t* requests, int64_t size);

// Writes each request's key among all the tables' rows, or kAbsentId. `rows` is at the positions of
// the requests' keys, and `first_keys` is on the device.
void keys_of_rows(const Context& context, const int64_t* requests, const int32_t* rows,
                  const int64_t* first_keys, Indices keys);

}  // namespace tsg
