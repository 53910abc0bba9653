// Reductions, scans and softmax along the rows of a ragged tensor. `splits` includes the last
// offset, and matrices have contiguous rows. Sums and means are not here: they are a Lookup with no
// ids.
#pragma once

#include "core/views.h"
#include "device/context.h"

namespace tsg {

// Writes each row's maxima, or its minima if `smallest` is set, for floats or int64. An empty row
// gives 0, and a NaN propagates.
void ragged_extremes(const Context& context, const Matrix& values, Indices splits, bool smallest,
                     const Matrix& out);

// Writes the cumulative sums of floats or int64, from each row's start, or from its end if
// `reverse` is set.
void ragged_cumsum(const Context& context, const Matrix& values, Indices splits, bool reverse,
                   const Matrix& out);

// Equal maxima share their row's gradient.
void ragged_max_gradient(const Context& context, const Matrix& grad, const Matrix& values,
                         Indices splits, const Matrix& out);

void ragged_softmax(const Context& context, const Matrix& values, Indices splits,
                    const Matrix& out);

void ragged_softmax_gradient(const Context& context, const Matrix& grad, const Matrix& softmax,
                             Indices splits, const Matrix& out);

}  // namespace tsg
