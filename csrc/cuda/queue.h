// Lets the jobs of for_each_job share their launches, so that many tables cost what one does.
//
// While a job runs, its launches are only recorded, as a list of steps. The jobs are independent,
// so steps of the same kind at the heads of their lists can then be merged into one launch.
#pragma once

#include <cuda_runtime.h>

#include <span>
#include <vector>

#include "device/context.h"

namespace tsg {

using StepItems = std::span<const std::shared_ptr<void>>;

// Starts the work of all the items. Steps with the same function are of one kind.
using StartStep = void (*)(const Context& context, StepItems items);

// Starts the item at once. Inside a job, records the item, to be started with the other jobs'
// items.
void submit(const Context& context, StartStep start, std::shared_ptr<void> item);

// Like `submit`, for work that cannot share a launch with other jobs.
void submit_alone(const Context& context, std::function<void()> work);

// Returns the call's stream. Throws inside a job, because the job's earlier steps are not on the
// stream yet, and work that was put there directly would overtake them.
cudaStream_t stream_of(const Context& context);

}  // namespace tsg
