// The gains of entries, and the gradient with respect to per-sample weights.
#pragma once

#include "lookup/terms.h"

namespace tsg {

// Computes `bags.scales` where a bag's length alone does not give its scale, or if `always` is set.
// Returns the memory that holds the scales, which the caller must keep. Bags in sum mode never get
// scales.
std::shared_ptr<void> attach_scales(const Context& context, Bags& bags, DType dtype,
                                    bool always = false);

// Writes each entry's id and its gain, which has the sum type. If `ids` is longer than the bags,
// the rest is filled with kSkippedId and gains of 0.
void write_entries(const Context& context, Bags bags, DType dtype, Indices ids, void* gains);

// Computes the gradient of a lookup with respect to its per-sample weights. Entry j gets one value
// of the sum type, at `out[places[j]]`, or at `out[j]` if `places` is absent.
void weight_gradient(const Context& context, Term term, const Matrix& table, void* out,
                     Indices places = {});

}  // namespace tsg
