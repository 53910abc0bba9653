// Keeping some rows of a matrix, of any element type.
#pragma once

#include "core/views.h"
#include "device/context.h"

namespace tsg {

// The flags as words of 64 bits, whose set bits are walked without a branch for each.
class Mask {
 public:
  Mask(const Context& context, const uint8_t* flags, int64_t count);

  // On CUDA this waits for the stream.
  int64_t count_kept() const;

  // out[i] becomes the number of rows that are kept before positions[i].
  void renumber(Indices positions, Indices out) const;

  // Both results are contiguous. `restore` is the way back, with zeros for the other rows.
  void keep(const Matrix& all, const Matrix& kept) const;
  void restore(const Matrix& kept, const Matrix& all) const;

 private:
  const Context* context_;
  int64_t num_words_;  // with one for the position past the end
  Scratch<uint64_t> words_;
  Scratch<int64_t> kept_before_;  // each word, and the end
};

}  // namespace tsg
