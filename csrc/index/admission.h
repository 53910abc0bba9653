// One call's lookup of keys in hash tables: probing, counting, admission and new rows.
//
// A call changes all its tables or none. Probing and counting write as they go, since a second pass
// would slow every lookup. If the call may still be refused, they save what they overwrite.
//
// On a GPU, the host learns only how many entries lack a row. That number bounds the distinct new
// keys, so it sizes the arrays, and the exact counts stay on the device.
#pragma once

#include <span>

#include "index/hash_index.h"
#include "index/selection.h"

namespace tsg {

struct HashTable {
  struct State {
    Matrix rows;
    double initial;
  };

  HashIndex index;
  // The remaining fields are for a training lookup.
  bool admits = false;
  int64_t* counters = nullptr;
  Matrix weight = {};             // this table's rows of its matrix
  std::vector<State> state = {};  // optimizer state, reset for each new key's row
  int64_t quota = INT64_MAX;      // the most keys to admit, if other shards share the room
};

// One feature's keys.
struct KeyRequest {
  int64_t table;
  KeyColumn keys;
  int32_t* rows;  // gets each key's row, at the key's position
  // The low 32 bits at a key's position say how often the key has occurred. Null means once each.
  const int64_t* counts = nullptr;
  // How many of the keys have no row, if known. If every request gives this, probing need not wait
  // for a GPU.
  std::optional<int64_t> absent = {};
};

class Admission {
 public:
  // Finds the keys that have rows, and decides which of the others are to get one.
  Admission(const Context& context, std::span<HashTable> tables,
            std::span<const KeyRequest> requests, bool is_trial = false);
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;

  // The distinct keys that have now occurred often enough, in the order in which they first occur.
  // On CUDA this waits for the stream.
  Indices new_keys(int64_t table) const;

  // Call exactly one of `undo` and `commit` after the constructor.
  void undo() { restore(nullptr); }

  // If a table is full, this undoes the call, and throws. Inside tsg.deferred_errors, a call that
  // `may_defer` records that error in place of throwing it.
  void commit(bool may_defer);

  // After `commit`: whether all the table's entries are known to have rows, and none is padding.
  bool is_complete(int64_t table) const;

 private:
  // One table's working state for its entries that have no row.
  struct Newcomers {
    std::vector<int64_t> requests;
    int64_t entries = 0;  // of all its requests
    int64_t absent = 0;
    bool may_be_undone = false;
    bool may_be_left_out = false;  // for want of room
    Scratch<int64_t> absent_keys;
    Scratch<int32_t*> absent_rows;  // where each absent entry's row goes
    Scratch<int32_t> found_rows;
    int64_t num_counted = 0;
    Scratch<int64_t> counted;
    Scratch<int64_t> counts_before;
    Selection chosen;  // the last selection applied to `keys`; has their exact number
    int64_t size = 0;  // an upper bound on that number, known to the host
    Scratch<int64_t> keys;
    Scratch<int64_t> counts;
    // `chosen` and `keys` as they were before `leave_out_largest`. They are kept alive because a
    // GPU reads them after that job has returned.
    Selection wanting;
    Scratch<int64_t> wanting_keys;
    int64_t refused = 0;            // entries that the host knows to have found no room
    Scratch<int64_t> more_refused;  // such entries that the device has counted, or null
    Scratch<KeySlot> added;
    Scratch<KeySlot> old_slots;  // if the slots must grow
  };

  Probe probe_for(int64_t request) const;
  int64_t room_in(int64_t table) const;
  template <class Body>
  void for_each_table(const Body& body);
  void probe();
  void find_newcomers(int64_t table);
  void leave_out_largest(int64_t table);
  void restore(const int64_t* only_if);
  void undo_if_full(bool may_defer);
  void give_rows(int64_t table);

  const Context* context_;
  std::span<HashTable> tables_;
  std::span<const KeyRequest> requests_;
  std::vector<Newcomers> newcomers_;           // for each table
  std::vector<int64_t> absent_;                // for each request
  std::vector<Scratch<int32_t>> seen_before_;  // for each request, if it may be undone
  Scratch<int64_t> counts_of_absent_;          // on the device, for each request
  Scratch<int64_t> is_refused_;  // on the device: whether a table is full. Null if none can be
};

}  // namespace tsg
