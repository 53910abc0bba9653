// The parts of one table's gradient, and how several become one.
#pragma once

#include <span>
#include <vector>

#include "core/bags.h"
#include "device/context.h"

namespace tsg {

// bagsᵀ · grad: what one lookup adds to the gradient of its table.
struct Term {
  Matrix grad;  // with contiguous rows
  Bags bags;
  std::span<const Section> sections = {};  // see group_by_id
  Indices grad_rows = {};                  // each bag's row of `grad`; absent: bag b has row b
};

// The cells of `joined` that a term's `grad_rows` count. It has the strides of the term's own.
inline Matrix cells_of(const Term& term, const Matrix& joined) {
  return {joined.data,    joined.dtype,    joined.element_bytes,
          term.grad.rows, term.grad.width, term.grad.row_stride};
}

// One matrix that has the rows of several, where they lie. It starts at the lowest in memory, and
// its stride divides the distance to every row of each. They all have rows.
Matrix span_matrices(std::span<const Matrix> parts);

int64_t first_row_in(const Matrix& spanning, const Matrix& part);

// The bags of several terms, end to end, so that their ids are grouped once. The gradients stay
// where they are, as copying them would cost more than the rest: `grad` spans them.
struct JoinedTerms {
  Term term;
  std::vector<std::shared_ptr<void>> memory;
};

// The terms have ids, and gradients of one width and type.
JoinedTerms join_terms(const Context& context, std::span<const Term> terms);

// Replaces the ids of `groups`, which count a term's bags, by those bags' rows of its gradient.
// Returns the memory that holds them, if they did not fit where they were.
std::shared_ptr<void> point_at_gradient(const Context& context, Indices grad_rows, Bags& groups);

}  // namespace tsg
