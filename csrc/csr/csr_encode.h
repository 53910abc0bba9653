// Packs one replica's bags into SparseCore partitions.
#pragma once

#include "csr/csr_layout.h"
#include "lookup/group_by_id.h"

namespace tsg {

struct CsrFeature {
  Bags bags;  // checked, with float32 weights
  int64_t table;
};

class CsrEncoder {
 public:
  // `cuts` divides the id buckets among the minibatches. It ascends within [1, kCsrBuckets), and
  // has one element fewer than there are minibatches.
  CsrEncoder(const Context& context, const Topology& topology,
             const std::vector<int64_t>& table_rows, const std::vector<int64_t>& cuts,
             const std::vector<CsrFeature>& features);

  const std::vector<int32_t>& row_pointers() const { return row_pointers_; }

  // The length of the three arrays, alignment gaps included.
  int64_t length() const { return length_; }

  void write(int32_t* sample_ids, int32_t* token_ids, float* gains) const;

  // Where a partition's entries go.
  struct Placement {
    int64_t first_rank;
    int64_t begin;
    int64_t end;
  };

 private:
  const Context* context_;
  int64_t rows_per_core_ = 0;
  Groups groups_;           // by partition, then token
  Scratch<int64_t> ranks_;  // for each grouped entry, the merged entries that start before it
  std::vector<Placement> placements_;
  std::vector<int32_t> row_pointers_;
  int64_t length_ = 0;
};

}  // namespace tsg
