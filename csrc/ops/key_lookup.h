// The stage of a plan's lookup that turns keys into rows of hash tables.
#pragma once

#include "ops/hash_arguments.h"

namespace tsg {

// A stack's whole input, or the keys of one lone feature as a matrix of one column.
struct KeyInput {
  StackInput input;
  int64_t features;
  int32_t* rows;  // gets each key's row, at the key's position
};

struct KeyFeature {
  int64_t table;
  int64_t input;
  int64_t position;  // among that input's features
};

// Finds each key's row, and admits new keys to the tables that train. It first raises whatever
// `log` holds, so a call with bad input changes nothing. On a GPU it waits once. If no table trains
// and `log` is deferred, it does not wait.
//
// Returns, for each table, whether all its entries are known to have rows. The caller must read the
// tables' matrices again, as one that was copy-on-write has new memory now.
std::vector<bool> look_up_keys(Call& call, const HashArguments& arguments,
                               std::span<const KeyInput> inputs,
                               std::span<const KeyFeature> features, FaultLog& log);

}  // namespace tsg
