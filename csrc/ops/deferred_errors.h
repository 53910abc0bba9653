// The state behind tsg.deferred_errors.
#pragma once

#include "ops/call.h"

namespace tsg {

// See Context::status. `device` is the index of the call's.
Fault* deferred_status(const Call& call, int32_t device);

}  // namespace tsg
