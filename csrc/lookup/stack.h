// The ids of many features, as bags over the one matrix that holds all their tables.
#pragma once

#include <vector>

#include "device/faults.h"
#include "lookup/terms.h"

namespace tsg {

// One feature of a stack. The struct is kept small, because a GPU gets it as a kernel argument.
struct StackFeature {
  const char* name;   // see `lasting`
  int32_t position;   // among the features of the input
  int32_t column;     // its first column in the output
  int64_t first_row;  // of its table in the matrix
  int64_t rows;
  int64_t padding_id;  // or kNoPadding, or kHasHoles
  Mode mode;
};

// The features that read one matrix. Other matrices may serve the rest of the input.
struct StackLayout {
  int64_t num_inputs = 0;
  int64_t num_columns = 0;
  int64_t width = 0;
  std::vector<StackFeature> features;  // by their tables' first rows
};

// A stack's input: all bags of the first feature, then those of the second, and so on. The offsets
// have been checked or repaired.
struct StackInput {
  Bags bags;
  int64_t batch = 0;
  bool by_sample = false;  // the ids are instead a matrix, with a column for each feature
  bool may_wait = true;    // whether to wait for a GPU to learn how many ids a matrix reads
  bool has_holes = true;   // false if the features with kHasHoles are known to have none

  // The next two methods number the entries feature by feature, even if the ids are a matrix.

  // Returns the feature of entry j, or `features` for an entry after the last bag.
  TSG_HOST_DEVICE int64_t feature_of(int64_t j, int64_t features) const {
    if (by_sample) {
      return j / batch;
    }
    return first_reaching(features, [&](int64_t i) { return bags.begin((i + 1) * batch) > j; });
  }

  // Returns where in the ids entry j lies.
  TSG_HOST_DEVICE int64_t position_of(int64_t j, int64_t feature, int64_t features) const {
    return by_sample ? (j - feature * batch) * features + feature : j;
  }
};

// Where each of an input's features has its ids. With offsets only the device knows that, so the
// columns may be used once `reads` is finished.
class FeatureColumns {
 public:
  FeatureColumns(const Context& context, const StackInput& input, int64_t features,
                 HostReads& reads);

  KeyColumn operator[](int64_t feature) const;

 private:
  Indices ids_;
  int64_t features_;
  int64_t batch_;
  std::vector<int64_t> starts_;  // empty for a matrix
  Scratch<int64_t> starts_on_device_;
};

class StackedBags {
 public:
  // An id outside its own table reads no row. Unless `fault` is null, the id is recorded there as
  // an error of `table`. `joined` is the output or its gradient, whose values are not read.
  StackedBags(const Context& context, const StackLayout& layout, const StackInput& input,
              const Matrix& joined, Fault* fault, const void* table = nullptr);

  // The ids are rows of the matrix. `grad` and `grad_rows` give each bag's place in `joined`.
  // Unless the input `may_wait`, skipped ids may follow the last bag.
  const Term& term() const { return term_; }

  // Like `term`, for another matrix of the shape of `joined`, such as the output's gradient. This
  // is the one method that may be called after the constructing op has returned. Arrays that it
  // allocates are added to `memory`.
  Term term_in(const Context& context, const Matrix& joined,
               std::vector<std::shared_ptr<void>>& memory) const;

  // Writes each entry's position in the input.
  void write_input_positions(int32_t* out) const;

  // Where a feature's entries are, in the input and among the bags.
  struct Span {
    StackFeature feature;
    int64_t source;
    int64_t target;
    int64_t count;
  };

 private:
  template <class T>
  T* array(int64_t count);
  Indices indices(int64_t count, int64_t limit);
  void place_features(const StackLayout& layout);
  void mark_sections();
  void describe_bags(const StackLayout& layout, const Matrix& joined);
  void resolve(int64_t row_step, Fault* fault, const void* table);

  const Context* context_;
  StackInput input_;
  int64_t num_inputs_;
  int64_t num_features_;
  int64_t joined_stride_;
  int64_t column_divisor_ = 0;  // of all the features' first columns
  bool has_tail_ = false;
  Scratch<Span> spans_;
  std::shared_ptr<std::vector<Section>> sections_;
  Term term_;
  std::vector<std::shared_ptr<void>> memory_;
};

// Concatenates the bags of several features, which must have been checked.
void join_bags(const Context& context, std::span<const Bags> features, Indices ids,
               Indices offsets);

}  // namespace tsg
