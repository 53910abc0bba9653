// The one lookup, for any plan: check the input, resolve the ids to rows, and pool those.
#pragma once

#include "ops/hash_arguments.h"
#include "ops/plan.h"

namespace tsg {

// Writes the sums of one matrix's bags to the places of `term`, for rows that are stored otherwise.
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

// Each feature's result, or the stack's one. Nothing changes unless all the input is good.
Tensors look_up(const LookupArguments& arguments);

}  // namespace tsg
