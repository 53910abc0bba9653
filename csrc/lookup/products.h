// The two products that the ops are made of, each with the memory that it needs.
#pragma once

#include "device/faults.h"
#include "lookup/group_by_id.h"
#include "lookup/rules.h"
#include "lookup/terms.h"

namespace tsg {

// The forward product, bags · table.
class Lookup {
 public:
  // Bag b goes to row `targets[b]` of the result, or to row b if `targets` is absent.
  Lookup(const Context& context, const Matrix& table, const Bags& bags, Indices targets = {});

  void write(const Matrix& out) const { write_rows(*context_, pooling_, out); }

 private:
  const Context* context_;
  std::shared_ptr<void> scales_;
  Pooling pooling_;
};

// The backward product, bagsᵀ · grad. It has one row for each distinct id.
class RowGradient {
 public:
  RowGradient(const Context& context, const Matrix& grad, const Bags& bags, int64_t num_rows);

  // Sums one or more terms. They must all have ids, and gradients of the same width and type.
  RowGradient(const Context& context, std::span<const Term> terms, int64_t num_rows);

  // Wraps a gradient that needs no grouping. `rows` has no repeats, and is absent if the gradient
  // is dense.
  RowGradient(const Context& context, const Matrix& grad, Indices rows);

  // Returns the number of distinct ids. On CUDA this waits for the stream.
  int64_t count_rows();

  // Writes the summed rows and their ids. Call count_rows first: it gives the length of both
  // outputs.
  void write_compact(const Matrix& values, Indices rows) const;

  // `out` is contiguous. Rows that no id names become zeros.
  void write_dense(const Matrix& out) const;

  // Makes `apply` do nothing if `*word`, which is on the device, is not 0. Only a GPU supports
  // this.
  void halt_if(const int64_t* word);

  void check_rows(const Rule& rule, const Update& update, const Finding& subject,
                  Fault* fault) const {
    rule.check_rows(*context_, pooling_, update, subject, fault);
  }

  void apply(const Rule& rule, const Update& update) const {
    rule.apply(*context_, pooling_, update);
  }

 private:
  void group(Term term, int64_t num_rows);
  void pool_groups(const Matrix& grad);

  const Context* context_;
  Groups groups_;
  Pooling pooling_;
};

// Copies `fault->claims`, which is not 0 once a fault has been recorded, to a new word on the
// device. All of a step's kernels test that one copy, so the step is never half applied.
Scratch<int64_t> snapshot_claims(const Context& context, const Fault* fault);

}  // namespace tsg
