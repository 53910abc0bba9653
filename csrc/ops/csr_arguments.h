// The four arrays that hold one replica's input to the SparseCore ops.
#pragma once

#include "csr/csr_decode.h"
#include "ops/call.h"

namespace tsg {

struct CsrTensors {
  Tensor row_pointers;
  Tensor sample_ids;
  Tensor token_ids;
  Tensor gains;

  CsrEntries decode(Call& call, const Topology& topology, int64_t samples, int64_t table_rows,
                    DType dtype) const {
    CsrInput input{call.index_vector("row_pointers", row_pointers),
                   call.index_vector("sorted_sample_ids", sample_ids),
                   call.index_vector("sorted_token_ids", token_ids),
                   call.gains("sorted_gains", gains, dtype),
                   gains.numel(),
                   dtype};
    require_dims("sorted_gains", gains, 1);
    return decode_csr(call, input, topology, samples, table_rows);
  }
};

}  // namespace tsg
