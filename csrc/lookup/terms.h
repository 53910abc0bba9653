// The terms of one table's gradient, and how several are joined into one.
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

// Returns the view of `joined`, a stack's output or its gradient, whose rows the term's `grad_rows`
// index. The view has the shape and strides of `term.grad`.
inline Matrix cells_of(const Term& term, const Matrix& joined) {
  return {joined.data,    joined.dtype,    joined.element_bytes,
          term.grad.rows, term.grad.width, term.grad.row_stride};
}

// Returns one matrix that covers the rows of all the parts, without copying them. It starts at the
// part with the lowest address, and its row stride divides the distance to every row of every part.
// No part may be empty.
Matrix span_matrices(std::span<const Matrix> parts);

int64_t first_row_in(const Matrix& spanning, const Matrix& part);

// The bags of several terms, end to end, so that their ids are grouped once. Copying the gradients
// would cost more than all the rest, so they stay where they are, and `term.grad` spans them.
struct JoinedTerms {
  Term term;
  std::vector<std::shared_ptr<void>> memory;
};

// The terms must all have ids, and gradients of the same width and type.
JoinedTerms join_terms(const Context& context, std::span<const Term> terms);

// The ids of `groups` are the numbers of a term's bags. This replaces each with that bag's row of
// the gradient, from `grad_rows`. Returns new memory that holds the rows if they need 64 bits, and
// otherwise null.
std::shared_ptr<void> point_at_gradient(const Context& context, Indices grad_rows, Bags& groups);

}  // namespace tsg
