// The arguments that describe hash tables.
#pragma once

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
std::vector<HashTable> read_indexes(Call& call, const Tensors& indexes, int64_t step = 1);

// A table's matrix, its first row there, and the renumberings that Python has made of its index.
inline constexpr int64_t kPlaceFields = 3;

struct HashArguments {
  const Tensors& matrices;
  const Tensors& indexes;              // each table's index, and then its counters
  const std::vector<int64_t>& places;  // kPlaceFields for each table
  const std::vector<bool>& admits;     // whether this is a training lookup of each table
  const Tensors& states;               // of optimizers, each with the rows of a matrix
  const std::vector<double>& starts;   // each state's matrix, and its value for a new key
};

// The tables of one call, which it has to itself if it may change any.
class HashTables {
 public:
  HashTables(Call& call, const HashArguments& arguments);

  // Call it once the admission is committed.
  void finish() const { writes_.finish(); }

  std::vector<HashTable> tables;

 private:
  IndexLock lock_;
  Writes writes_;
};

// Where the keys of each of the input's features lie. On CUDA this may wait for the stream.
std::vector<KeyColumn> feature_columns(const Context& context, const StackInput& input,
                                       int64_t features);

}  // namespace tsg
