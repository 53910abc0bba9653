// The search for one key, for the kernels that probe an index.
#pragma once

#include "index/key_slots.h"
#include "launch.h"

namespace tsg {

// Returns the key's slot, or null if the index does not have the key.
TSG_HOST_DEVICE inline KeySlot* slot_of(KeySlots index, int64_t key, uint64_t home) {
  for (uint64_t step = 0; step <= index.mask; ++step) {
    KeySlot* slot = index.slots + ((home + step) & index.mask);
    if (atomic_read(&slot->place) == 0) {
      break;
    }
    if (slot->key == key) {
      return slot;
    }
  }
  return nullptr;
}

}  // namespace tsg
