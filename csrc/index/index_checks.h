// Checks of a hash table that run on its device, so that the host need not wait for them.
#pragma once

#include "device/faults.h"
#include "index/hash_index.h"

namespace tsg {

// The error message for a damaged index, to follow the index's name.
inline constexpr const char* kIndexIsSpoiled =
    " is a hash table's index that has been overwritten or averaged. Copy a hash table's buffers, "
    "as AveragedModel does with use_buffers=False, and then load the table again";

// Records a fault if the index is not sound, if it has been renumbered other than `renumberings`
// times, or if `weight`, the table's own rows, was written before the table had any key.
void check_hash_table(const Context& context, Name name, const int64_t* words, const Matrix& weight,
                      int64_t renumberings, Fault* fault);

}  // namespace tsg
