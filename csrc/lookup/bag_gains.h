// The gains of entries, and their gradient in the weights.
#pragma once

#include "lookup/terms.h"

namespace tsg {

// Computes `bags.scales` if a bag's length does not give its scale, or `always`, and returns the
// memory that holds them. A plain sum needs none.
std::shared_ptr<void> attach_scales(const Context& context, Bags& bags, DType dtype,
                                    bool always = false);

// Writes each entry's id and gain, of the sum type. `ids` may be longer than the bags are, and is
// then filled up with kSkippedId.
void write_entries(const Context& context, Bags bags, DType dtype, Indices ids, void* gains);

// The gradient of a weighted lookup in its weights: one value of the sum type for each entry, which
// goes to `out[places[j]]`, or without `places` to `out[j]`.
void weight_gradient(const Context& context, Term term, const Matrix& table, void* out,
                     Indices places = {});

}  // namespace tsg
