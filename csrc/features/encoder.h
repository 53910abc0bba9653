// Encodes the columns of a batch of rows as ids, ordered by example and then by feature.
#pragma once

#include <vector>

#include "device/context.h"
#include "features/feature.h"

namespace tsg {

class Encoder {
 public:
  // Reports the first cell that could not be encoded, if there is one.
  struct Verdict {
    CellFault fault = CellFault::kNone;
    int64_t row = 0;
    int64_t feature = 0;
    // True if `write` was called without splits and met a list. Its output is then unusable.
    bool has_lists = false;
  };

  // If `num_bins` is 0, the ids are hashes of 63 bits.
  Encoder(const Context& context, const std::vector<Feature>& features, int64_t rows,
          int64_t num_bins);

  // Fills in the `rows * features + 1` splits of the ids, and returns the number of ids. On CUDA
  // this waits for the stream.
  int64_t count(int64_t* splits) const;

  // Writes the ids. If `splits` is null, each feature must have one id per row. `weights` is null
  // unless a feature is of kind kPairs.
  void write(const int64_t* splits, int64_t* ids, float* weights) const;

  // Returns what `count` and `write` have found. On CUDA this waits for the stream.
  Verdict verdict() const;

 private:
  const Context* context_;
  Scratch<Feature> features_;
  int64_t num_features_;
  int64_t rows_;
  int64_t num_bins_;
  Scratch<int64_t> findings_;
};

}  // namespace tsg
