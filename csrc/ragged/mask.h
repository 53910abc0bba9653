// Keeping some rows of a matrix, of any element type.
#pragma once

#include "core/views.h"
#include "device/context.h"

namespace tsg {

// A boolean mask packed into 64-bit words, so that kernels can walk the set bits without a branch
// for each flag.
class Mask {
 public:
  Mask(const Context& context, const uint8_t* flags, int64_t count);

  // Returns the number of flags that are set. On CUDA this waits for the stream.
  int64_t count_kept() const;

  // out[i] becomes the number of rows that are kept before positions[i].
  void renumber(Indices positions, Indices out) const;

  // `keep` gathers the rows whose flags are set. `restore` inverts it, and fills the other rows
  // with zeros. Both outputs are contiguous.
  void keep(const Matrix& all, const Matrix& kept) const;
  void restore(const Matrix& kept, const Matrix& all) const;

 private:
  const Context* context_;
  int64_t num_words_;  // includes a word for the position just past the last flag
  Scratch<uint64_t> words_;
  Scratch<int64_t> kept_before_;  // the set bits before each word, and then their total
};

}  // namespace tsg
