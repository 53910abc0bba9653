// Writes to a served model's tensors that are ready to be made, and can then no longer fail.
#pragma once

#include "ops/tensors.h"
#include "serving/index_edits.h"

namespace tsg {

// Whether plain copies of bytes can read and write it. Any other goes through torch's own ops, so
// a change reaches every device.
bool is_plain(const Tensor& tensor);

// The tensor itself if it is plain, or else a plain copy.
Tensor on_host(const Tensor& tensor);

// Plain zeros, of which only the written pages take memory.
Tensor host_zeros(const Shape& shape, ScalarType type);

// A plain tensor, or its copy on the device of `like`.
Tensor beside(const Tensor& like, const Tensor& values);

// A copy with more rows, on the same device. The new ones are zeros.
Tensor lengthened(const Tensor& tensor, int64_t rows);

class Patch {
 public:
  // All of the target. `values` is plain, and has its shape and type.
  Patch(Tensor target, const Tensor& values);

  // Some of the target's rows, from rows of `values`, which has their width and type.
  Patch(Tensor target, const Tensor& values, RowCopies copies);

  static Patch of_words(const Tensor& target, const WordEdits& words);

  // Rows that move within the target. It reads them now.
  static Patch of_moves(const Tensor& target, const RowCopies& moves);

  void write() const;

 private:
  Tensor target_;
  Tensor values_;
  std::optional<RowCopies> copies_;  // for a plain target
  OptionalTensor positions_;         // for any other
};

}  // namespace tsg
