// The ids of many features, as bags over the one matrix that holds all their tables.
#pragma once

#include <string>
#include <vector>

#include "kernels/terms.h"

namespace tsg {

struct StackFeature {
  int64_t position;   // among the features of the input
  int64_t column;     // its first in the output
  int64_t first_row;  // of its table in the matrix
  int64_t rows;
  int64_t padding_id;
  Mode mode;
};

// The features that read one matrix. Other matrices may serve the rest of the input.
struct StackLayout {
  int64_t num_inputs = 0;
  int64_t num_columns = 0;
  int64_t width = 0;
  std::vector<StackFeature> features;  // by their tables' first rows
  std::vector<std::string> names;
};

// The bags of the first feature, then those of the second. Their offsets have been checked.
struct StackInput {
  Bags bags;
  int64_t batch = 0;
  bool by_sample = false;  // the ids are instead a matrix, with a column for each feature
};

// Where the entries of each of the input's features begin, and where the last one's end.
std::vector<int64_t> feature_starts(const Context& context, const StackInput& input,
                                    int64_t features);

class StackedBags {
 public:
  // Throws for an id that is outside its own table. On CUDA this waits for the stream.
  // `joined` is the output or its gradient, of which only the strides are used.
  StackedBags(const Context& context, const StackLayout& layout, const StackInput& input,
              const Matrix& joined);

  // The ids are rows of the matrix. `grad` and `grad_rows` give each bag's place in `joined`.
  const Term& term() const { return term_; }

  // The way back: each entry's place in the input.
  void write_input_positions(int32_t* out) const;

  // Where a feature's entries are, in the input and among the bags.
  struct Span {
    StackFeature feature;
    int64_t source;
    int64_t target;
    int64_t count;
    int64_t first_cell;
  };

 private:
  template <class T>
  T* array(int64_t count);
  Indices indices(int64_t count, int64_t limit);
  std::vector<Span> place_features(const StackLayout& layout);
  void mark_sections(const std::vector<Span>& spans);
  void describe_bags(const StackLayout& layout, const Matrix& joined);
  void resolve(const StackLayout& layout, const std::vector<Span>& spans, int64_t row_step);

  const Context* context_;
  StackInput input_;
  int64_t num_inputs_;
  int64_t num_features_;
  Scratch<Span> spans_;
  std::shared_ptr<std::vector<Section>> sections_;
  Term term_;
  std::vector<std::shared_ptr<void>> memory_;
};

// Lays the bags of several features end to end. They have been checked.
void join_bags(const Context& context, std::span<const Bags> features, Indices ids,
               Indices offsets);

}  // namespace tsg
