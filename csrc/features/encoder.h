// From all the columns of some rows to their ids: example by example, and feature by feature.
#pragma once

#include <vector>

#include "device/context.h"
#include "features/feature.h"

namespace tsg {

class Encoder {
 public:
  // The first cell that has no id.
  struct Verdict {
    CellFault fault = CellFault::kNone;
    int64_t row = 0;
    int64_t feature = 0;
    bool has_lists = false;  // whether `write` without splits has met one, and so is of no use
  };

  // With 0 bins, an id has 63 bits.
  Encoder(const Context& context, const std::vector<Feature>& features, int64_t rows,
          int64_t num_bins);

  // Fills in the `rows * features + 1` splits of the ids, and returns the last. On CUDA it waits.
  int64_t count(int64_t* splits) const;

  // Without `splits`, each feature has one id a row. `weights` is null unless there are pairs.
  void write(const int64_t* splits, int64_t* ids, float* weights) const;

  // On CUDA it waits.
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
