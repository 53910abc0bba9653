// The one lookup, for any plan: check the input, resolve the ids to rows, and pool those.
#pragma once

#include "ops/hash_arguments.h"
#include "ops/plan.h"

namespace tsg {

// Pools one matrix's bags into the places that `term` gives. It replaces the ordinary pooling for
// rows in another form, such as compacted or quantised rows.
using PoolStored = std::function<void(const Call& call, int64_t matrix, const Term& term)>;

struct LookupArguments {
  const Plan& plan;
  const Tensors& matrices;
  // The ids, offsets and weights of each feature, or of the whole stack.
  const std::vector<OptionalTensor>& arrays;
  const HashArguments* hashed = nullptr;
  ResolvedBags* kept = nullptr;  // gets the bags, for a backward pass
  const char* name = "tables";   // of the matrices, in errors
  // For a stack whose matrices only give the widths and the type of rows that lie elsewhere.
  const std::vector<int64_t>* row_counts = nullptr;
  PoolStored pool_stored = nullptr;
};

// Returns each feature's result, or a stack's single result. Nothing changes unless all the input
// is valid.
Tensors look_up(const LookupArguments& arguments);

}  // namespace tsg
