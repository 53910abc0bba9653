// The arguments that describe hash tables.
#pragma once

#include <algorithm>
#include <mutex>
#include <shared_mutex>

#include "index/admission.h"
#include "lookup/stack.h"
#include "ops/writes.h"

namespace tsg {

// Lookups that only read run side by side. Whatever changes an index runs alone.
class IndexLock {
 public:
  explicit IndexLock(bool changes);

 private:
  std::shared_lock<std::shared_mutex> reading_;
  std::unique_lock<std::shared_mutex> writing_;
};

// Checks every `step`th tensor of `indexes` as an index, and reads its facts. The caller must hold
// an IndexLock. Any reads in `along` are completed in the same wait.
std::vector<HashTable> read_indexes(Call& call, const Tensors& indexes, int64_t step = 1,
                                    HostReads* along = nullptr);

// Returns an index's memory. Checks its device, type and size, but not its contents.
int64_t* words_of_index(Call& call, Name name, const Tensor& index);

// Checks a list that has, for each feature, the position of its table among `tables`, or -1.
void require_tables(const char* name, const std::vector<int64_t>& of_features, int64_t tables);

// `places` has three numbers for each table: its matrix, its first row in that matrix, and how
// often Python has renumbered its index.
inline constexpr int64_t kPlaceFields = 3;

struct HashArguments {
  const Tensors& matrices;
  const Tensors& indexes;              // each table's index, and then its counters
  const std::vector<int64_t>& places;  // kPlaceFields for each table
  const std::vector<bool>& admits;     // whether this is a training lookup of each table
  const Tensors& states;               // of optimizers, each with the rows of a matrix
  const std::vector<double>& starts;   // each state's matrix, and its value for a new key

  bool trains() const { return std::ranges::find(admits, true) != admits.end(); }
};

// The hash tables of one call. This holds the IndexLock, exclusively if any table trains.
class HashTables {
 public:
  // Does not wait for the device. Faults in a table's contents are recorded in `log`.
  HashTables(Call& call, const HashArguments& arguments, FaultLog& log);

  // Raises what `log` holds, and fills in the tables' facts. `log` must not be deferred.
  void read_facts(FaultLog& log);

  // Completes the writes to the weights and states. Call this after the admission is committed.
  void finish() const { writes_.finish(); }

  std::vector<HashTable> tables;

 private:
  Call* call_;
  const Tensors* indexes_;
  IndexLock lock_;
  Writes writes_;
};

}  // namespace tsg
