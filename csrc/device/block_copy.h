// Many copies within the device, in one launch.
#pragma once

#include <vector>

#include "device/context.h"

namespace tsg {

struct BlockCopy {
  void* to;
  const void* from;  // null: zeros
  int64_t elements;
};

void copy_blocks(const Context& context, const std::vector<BlockCopy>& copies,
                 int64_t element_bytes);

}  // namespace tsg
