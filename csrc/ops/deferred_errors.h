// The state behind tsg.deferred_errors.
#pragma once

#include "ops/call.h"

namespace tsg {

// Implements Context::status. `device` is the index of the call's device.
Fault* deferred_status(const Call& call, int32_t device);

}  // namespace tsg
