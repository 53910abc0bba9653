#include "index/index_checks.h"

#include "launch.h"

namespace tsg {
namespace {

// Every floating type keeps its sign in the top bit of its last byte, and -0.0 is zero too.
TSG_HOST_DEVICE bool has_values(const Matrix& weight, int64_t row) {
  const int64_t size = weight.element_bytes;
  const auto* first = static_cast<const uint8_t*>(weight.data) + row * weight.row_stride * size;
  int bits = 0;
  for (int64_t column = 0; column < weight.width; ++column) {
    for (int64_t byte = 0; byte < size; ++byte) {
      bits |= first[column * weight.column_stride * size + byte] & (byte + 1 < size ? 0xff : 0x7f);
    }
  }
  return bits != 0;
}

}  // namespace

void check_hash_table(const Context& context, Name name, const int64_t* words, const Matrix& weight,
                      int64_t renumberings, Fault* fault) {
  const int64_t most_slots = slots_for(weight.rows);
  // The host formats the error, so the kernel must record the host addresses of these strings.
  const char* spoiled = kIndexIsSpoiled;
  const char* mixed =
      " is the index of a hash table that has evicted or loaded keys since this table was its "
      "copy, so the rows here mix those of different keys. Make a new AveragedModel after evict or "
      "a load";
  const char* written =
      " is the index of a hash table whose weight was written before the table had any key, but "
      "each key's row is drawn when the key arrives. Pass init_std in place of torch.nn.init, or "
      "build the table with from_items. reset_parameters() clears the weight";
  for_each(context, 1, [=] TSG_HOST_DEVICE(int64_t /*only*/) {
    const IndexFacts& facts = *reinterpret_cast<const IndexFacts*>(words);
    const char* complaint = nullptr;
    if (!facts.are_sound(weight.rows, most_slots)) {
      complaint = spoiled;
    } else if (facts.renumberings != renumberings) {
      complaint = mixed;
    } else if (facts.end == 0 && facts.now == 0 && weight.rows > 0 &&
               (has_values(weight, 0) || has_values(weight, weight.rows - 1))) {
      complaint = written;
    }
    if (complaint != nullptr && atomic_add(&fault->claims, 1) == 0) {
      fault->first.table = weight.data;
      fault->first.name = name;
      fault->first.complaint = complaint;
    }
  });
}

}  // namespace tsg
