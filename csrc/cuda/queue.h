// Lets the jobs of for_each_job share their launches, so that many tables cost what one does.
//
// While a job runs, what it would start is only written down, as a list of steps. The jobs are
// independent, so the steps of one kind at the heads of their lists can then be taken as one.
#pragma once

#include <cuda_runtime.h>

#include <span>
#include <vector>

#include "device/context.h"

namespace tsg {

using StepItems = std::span<const std::shared_ptr<void>>;

// Starts the work of all the items. Steps with the same function are of one kind.
using StartStep = void (*)(const Context& context, StepItems items);

// Starts the item now, or inside a job, along with the other jobs' items.
void submit(const Context& context, StartStep start, std::shared_ptr<void> item);

// For work that cannot be shared.
void submit_alone(const Context& context, std::function<void()> work);

// Throws inside a job, where the stream does not yet hold the job's earlier steps.
cudaStream_t stream_of(const Context& context);

}  // namespace tsg
