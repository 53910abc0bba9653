// Tables whose row i lives on shard i % shards: what goes into a Route, and the owner's side of it.
#pragma once

#include "exchange/route.h"
#include "lookup/stack.h"

namespace tsg {

// One table's checked bags, among those of several tables that are numbered end to end.
struct PlacedBags {
  Bags bags;
  int64_t first_id;  // of its table
  int64_t end_id;
  int64_t first_bag;    // in the output, which has every feature's bags end to end
  int64_t first_entry;  // likewise in the input
};

// Concatenates the features' bags, which must be sorted by table. `out` gives the output's width
// and type.
RoutedBags join_features(const Context& context, std::span<const PlacedBags> features,
                         const Matrix& out);

// Returns the bags of a stack's features. An id outside its own table is recorded in `fault`.
RoutedBags stack_features(const Context& context, const StackLayout& layout,
                          const StackInput& input, const Matrix& out, Fault* fault);

// Renumbers ids in place, from `shard * shard_rows + row` to `row * shards + shard`.
void interleave_shards(const Context& context, Indices ids, int64_t shard_rows, int64_t shards);

// Writes the sum of each query's rows. Table t's keys start at `first_keys[t]`. A key that names no
// row is skipped. Without `lengths`, each key is a query.
void answer_queries(const Context& context, std::span<const Matrix> tables,
                    std::span<const int64_t> first_keys, Indices keys, Indices lengths,
                    const Matrix& out);

// Whether some id may be negative. A CPU checks, because its loops are faster if none is. A GPU
// answers true, to avoid a wait.
bool may_have_holes(const Context& context, Indices ids);

// The queries as bags over one table's rows, in memory of their own.
Bags bags_of_queries(const Context& context, int64_t num_rows, Indices keys, Indices lengths,
                     std::vector<std::shared_ptr<void>>& memory);

// Writes a hash of column 0 of `count` rows that lie `step` apart, or 0 if those values are all
// equal.
void sample_digest(const Context& context, const Matrix& shard, int64_t first_row, int64_t count,
                   int64_t step, int64_t* digest);

// Standard normal values that depend on the seed, the row's id and the column alone. Row r of the
// shard has the id first_row + r * row_step.
void fill_normal_rows(const Context& context, const Matrix& shard, uint64_t seed,
                      uint64_t first_row, uint64_t row_step);

}  // namespace tsg
