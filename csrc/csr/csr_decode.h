// Reads one replica's SparseCore partitions as a list of entries, checking all that it reads.
#pragma once

#include "core/bags.h"
#include "csr/csr_layout.h"
#include "device/context.h"

namespace tsg {

struct CsrInput {
  Indices row_pointers;
  Indices sample_ids;
  Indices token_ids;
  const void* gains;  // of the sum type of `dtype`
  int64_t num_gains;
  DType dtype;
};

// `bags` has one bag for each sample, and uses bag_of_entry. Its ids number the rows of all the
// replicas' tables, laid end to end. The other members own its memory.
struct CsrEntries {
  Bags bags;
  Scratch<int64_t> ids;
  Scratch<int32_t> samples;
  std::shared_ptr<void> gains;
};

// `samples` and `table_rows` are the counts for one replica.
CsrEntries decode_csr(const Context& context, const CsrInput& input, const Topology& topology,
                      int64_t samples, int64_t table_rows);

// Writes the entries' ids and gains ordered by sample. `offsets` gets the start of each sample, and
// the end of the last.
void order_by_sample(const Context& context, const Bags& entries, DType dtype, Indices ids,
                     Indices offsets, void* gains);

}  // namespace tsg
