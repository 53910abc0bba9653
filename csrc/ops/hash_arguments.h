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

// Checks each index, and reads its facts. It takes every `step`th tensor. Hold an IndexLock.
// The reads that `along` holds are completed in the same wait.
std::vector<HashTable> read_indexes(Call& call, const Tensors& indexes, int64_t step = 1,
                                    HostReads* along = nullptr);

// The words of an index, of which this checks only what the host can see.
int64_t* words_of_index(Call& call, Name name, const Tensor& index);

// A table's matrix, its first row there, and the renumberings that Python has made of its index.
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

// The tables of one call, which it has to itself if it may change any.
class HashTables {
 public:
  // It does not wait. What is wrong with the contents of a table goes into `log`.
  HashTables(Call& call, const HashArguments& arguments, FaultLog& log);

  // Raises what `log` holds, and fills in the tables' facts. `log` must not be deferred.
  void read_facts(FaultLog& log);

  // Call it once the admission is committed.
  void finish() const { writes_.finish(); }

  std::vector<HashTable> tables;

 private:
  Call* call_;
  const Tensors* indexes_;
  IndexLock lock_;
  Writes writes_;
};

// Where the keys of each of an input's features lie. With offsets only the device knows that, so
// the columns may be used once `reads` is finished.
class FeatureColumns {
 public:
  FeatureColumns(const Context& context, const StackInput& input, int64_t features,
                 HostReads& reads);

  KeyColumn operator[](int64_t feature) const;

 private:
  Indices keys_;
  int64_t features_;
  int64_t batch_;
  std::vector<int64_t> starts_;  // empty for a matrix
  Scratch<int64_t> starts_on_device_;
};

}  // namespace tsg
