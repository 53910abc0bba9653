// A lookup in rows that other ranks own, as the product of two smaller ones.
//
// Row i lives on shard i % shards, as its row i / shards. This rank sends each owner *queries*,
// which are bags of that owner's rows, and pools the answers. A query is one distinct row, or, for
// long bags, all that the owner has of one bag. Backward sends a gradient for each query.
//
// The owners come in rank order, but with this rank last. The other ranks' share of any array is
// then contiguous, so a collective takes it without a copy.
#pragma once

#include "device/host_reads.h"
#include "lookup/group_by_id.h"
#include "lookup/terms.h"

namespace tsg {

// Some features' bags, in memory of their own. `term.grad` gives only a width and a stride.
struct RoutedBags {
  Term term;
  Indices input_positions;  // of the entries; present if they have weights
  std::vector<std::shared_ptr<void>> memory;
};

// Whether the owners should pool a feature's bags, instead of sending its distinct rows. Pooling
// sends a row for each bag and shard, so it pays only if there are likely to be more distinct ids
// than that. docs/sharding.md has figures.
inline bool pools_at_owners(int64_t ids, int64_t bags, int64_t table_rows, int64_t shards) {
  return shards > 1 && ids > 3 * shards * bags && table_rows >= 4 * shards * bags;
}

struct Place {
  int64_t rank;
  int64_t shards;
};

// The bags that their owners pool, cut further at every 2^bits entries. One thread sorts a piece by
// its owners, so a GPU takes short pieces. A CPU keeps the bags whole.
struct BagPieces {
  Bags whole;
  int bits = 62;

  // Returns the bag's first piece. For `bag == whole.num_bags`, returns the number of pieces.
  TSG_HOST_DEVICE int64_t first_piece(int64_t bag) const {
    return bag + (whole.begin(bag) >> bits);
  }
};

class Route {
 public:
  // Where an owner's share starts. Its queries for rows come before those for bags.
  struct Firsts {
    int64_t key;
    int64_t query;
    int64_t bag_query;
  };

  // `by_row` has the bags whose rows this rank fetches, and `by_bag` the bags that the owners pool,
  // which have no weights. Ids are below `num_rows`. The route's sizes are added to `reads`,
  // so that several routes can share one wait for a GPU.
  Route(const Context& context, RoutedBags by_row, RoutedBags by_bag, int64_t num_rows, Place place,
        DType dtype, HostReads& reads);

  // Call this once, after `reads` is finished and before any of the methods below.
  void take_sizes(const Context& context);

  // For each owner: how many queries it gets, and how many keys those hold.
  const std::vector<int64_t>& queries() const { return queries_; }
  const std::vector<int64_t>& keys() const { return keys_; }
  int64_t num_queries() const { return num_queries_; }
  int64_t num_keys() const { return num_keys_; }

  // Writes each query's keys, which are row numbers within the owner's shard, and its length,
  // unless `lengths` is absent. Call this once, before any of the methods below.
  void write_queries(const Context& context, Indices keys, Indices lengths);

  // In all that follows, `out` and `grad` are contiguous, and stand for the joined output.
  void pool(const Context& context, const Matrix& answers, const Matrix& out) const;

  // Writes `scale` times the gradient of each query to `sums`, in the sum type.
  void sum(const Context& context, const Matrix& grad, double scale, const Matrix& sums) const;

  // Sets `*may_overflow`, on the device, to whether any of `sums` is not finite, or is large enough
  // to overflow when its owner adds up the ranks' gradients.
  void find_overflow(const Context& context, const Matrix& sums, int64_t* may_overflow) const;

  // Replaces by kAbsentId each key that no used bag reads. `used` has a flag for each output row.
  void drop_unused(const Context& context, const bool* used, Indices keys) const;

  // Writes the gradient of each weight of `by_row` to that weight's place in the input.
  void weight_gradient(const Context& context, const Matrix& grad, const Matrix& answers,
                       void* out) const;

 private:
  int64_t units() const { return chunks_.num_bags + pieces_.num_bags; }
  void cut_bags(const Context& context);
  void count_keys(const Context& context, HostReads& reads);
  void place_rows(const Context& context, Indices keys);
  void sum_rows(const Context& context, const Matrix& grad, double scale, const Matrix& sums) const;
  void sum_bags(const Context& context, const Matrix& grad, double scale, const Matrix& sums) const;

  RoutedBags by_row_;
  RoutedBags by_bag_;
  int64_t rank_;
  int64_t shards_;
  DType dtype_;
  Groups groups_;   // of by_row_'s entries, by their positions
  Bags chunks_;     // runs of by_row_'s distinct ids
  BagPieces cuts_;  // of by_bag_
  Bags pieces_;
  // A cursor for each owner and unit, where the units are the chunks and then the pieces. A cursor
  // is at the start of its unit's keys until `write_queries` moves it to their end.
  Scratch<int64_t> cursors_;
  Scratch<Firsts> firsts_;  // for each owner
  Scratch<int32_t> query_of_group_;
  Bags row_answers_;  // by_row_, with queries for ids
  Bags bag_answers_;  // the same for by_bag_, with one query for each owner
  std::vector<int64_t> queries_;
  std::vector<int64_t> keys_;
  // For each owner, where the keys of its row queries and of its bag queries start. Then their end.
  std::vector<int64_t> bounds_;
  Scratch<int64_t> bounds_on_device_;
  int64_t num_queries_ = 0;
  int64_t num_keys_ = 0;
};

}  // namespace tsg
