// From any 64-bit key to its row: open addressing, in a power of two of slots.
#pragma once

#include <optional>

#include "core/bags.h"
#include "core/random.h"
#include "device/context.h"

namespace tsg {

// Linear probing: a key is in the first slot, from its `home` on, that was free when it was
// inserted. Exported models depend on this layout and on `home`, so both are frozen.
struct KeySlot {
  int64_t key;
  int64_t place;  // the low half: 1 + its row, or 0 if free; the high half: when it was last seen

  static constexpr int64_t kLowHalf = 0xffffffff;

  TSG_HOST_DEVICE static KeySlot of(int64_t key, int64_t row, int64_t last_seen) {
    return {key, last_seen << 32 | (row + 1)};
  }
  TSG_HOST_DEVICE int64_t row() const { return (place & kLowHalf) - 1; }
};

struct KeySlots {
  KeySlot* slots;
  uint64_t mask;  // one less than the number of slots, which is at most 2^32

  TSG_HOST_DEVICE uint32_t home(int64_t key) const { return uint32_t(scramble(key) & mask); }
};

// The entries that one team probes, how many entries ahead it prefetches, and the estimated work of
// one probe. kProbeAhead is a multiple of the warp size, so that a lane reads only its own writes.
inline constexpr int64_t kProbeRun = 2048;
inline constexpr int64_t kProbeAhead = 32;
inline constexpr int64_t kProbeWork = 8;

struct Probe {
  KeySlots index;
  int64_t num_rows;  // a slot that names a later row counts as no key's
  std::optional<int64_t> padding_key;
  int64_t now = 0;                 // unless it is 0, the keys that are found count as seen then
  int32_t* seen_before = nullptr;  // unless it is null, gets the time that each entry found
};

// Writes each key's row, kAbsentId or kSkippedId, at the key's position in `rows`. Adds the number
// of absent ones to `*absent`.
void find_rows(const Context& context, const Probe& probe, const KeyColumn& keys, int32_t* rows,
               int64_t* absent);

// Gives the keys back the times that they had before `find_rows`, which filled `seen_before`. It
// does nothing if `only_if` points to a 0 on the device.
void restore_times(const Context& context, const Probe& probe, const KeyColumn& keys,
                   const int32_t* rows, const int64_t* only_if);

// Copies the keys' rows to the same positions of a wider vector.
void widen_rows(const Context& context, const KeyColumn& keys, const int32_t* rows, int64_t* out);

// Inserts the keys of `added`, which must be distinct and new. Free slots in `added` are skipped.
// The caller must make room, because a key that finds no free slot in `index` is dropped.
void insert_keys(const Context& context, KeySlots index, const KeySlot* added, int64_t count);

}  // namespace tsg
