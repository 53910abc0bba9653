// Writes to a served model's tensors, prepared in advance so that committing them cannot fail.
#pragma once

#include "ops/tensors.h"
#include "serving/index_edits.h"

namespace tsg {

// Returns whether the tensor is "plain": contiguous and on the CPU, so that memcpy can read and
// write it. Other tensors go through torch's own ops, so changes work on every device.
bool is_plain(const Tensor& tensor);

// Returns the tensor itself if it is plain, and otherwise a plain copy.
Tensor on_host(const Tensor& tensor);

// Returns a plain tensor of zeros. If it is large, only the pages that are written take memory.
Tensor host_zeros(const Shape& shape, ScalarType type);

// Returns `values`, which is plain, on the device of `like`. It is copied unless that is the CPU.
Tensor beside(const Tensor& like, const Tensor& values);

// Returns a copy of the tensor on the same device, extended with zeros to `rows` rows.
Tensor lengthened(const Tensor& tensor, int64_t rows);

class Patch {
 public:
  // Overwrites the whole target. `values` is plain, and has the target's shape and type.
  Patch(Tensor target, const Tensor& values);

  // Overwrites some of the target's rows with rows of `values`, which has the target's width and
  // type.
  Patch(Tensor target, const Tensor& values, RowCopies copies);

  static Patch of_words(const Tensor& target, const WordEdits& words);

  // Moves rows within the target. The source rows are read now, and not in `write`.
  static Patch of_moves(const Tensor& target, const RowCopies& moves);

  void write() const;

 private:
  Tensor target_;
  Tensor values_;
  std::optional<RowCopies> copies_;  // for a plain target
  OptionalTensor positions_;         // for a target that is not plain
};

}  // namespace tsg
