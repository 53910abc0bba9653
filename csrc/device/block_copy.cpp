#include "device/block_copy.h"

#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

// A GPU cuts each copy into parts, so that a copy of the average length has a word for each lane.
template <class Word>
void copy_blocks_as(const Context& context, const BlockCopy* copies, int64_t count, int64_t work) {
  const int64_t parts = Team::kSize == 1 || count == 0 ? 1 : divide_up(work, count * Team::kSize);
  for_each_row(context, count * parts, work, [=] TSG_HOST_DEVICE(int64_t row, Team team) {
    const BlockCopy copy = copies[quotient(row, parts)];
    const int64_t length = quotient(copy.elements + parts - 1, parts);
    const int64_t begin = (row - quotient(row, parts) * parts) * length;
    const auto* from = static_cast<const Word*>(copy.from);
    for (const int64_t i : team.share(begin, smaller(begin + length, copy.elements))) {
      static_cast<Word*>(copy.to)[i] = from == nullptr ? 0 : from[i];
    }
  });
}

}  // namespace

void copy_blocks(const Context& context, const std::vector<BlockCopy>& copies,
                 int64_t element_bytes) {
  constexpr int64_t kLongest = 8192;  // so that one large block is shared out too
  std::vector<BlockCopy> pieces;
  int64_t work = 0;
  for (const BlockCopy& copy : copies) {
    for (int64_t done = 0; done < copy.elements; done += kLongest) {
      const int64_t bytes = done * element_bytes;
      pieces.push_back(
          {static_cast<char*>(copy.to) + bytes,
           copy.from == nullptr ? nullptr : static_cast<const char*>(copy.from) + bytes,
           smaller(kLongest, copy.elements - done)});
    }
    work += copy.elements;
  }
  const auto on_device = upload(context, pieces);
  with_word_type(element_bytes, [&]<class Word>() {
    copy_blocks_as<Word>(context, on_device.get(), std::ssize(pieces), work);
  });
}

}  // namespace tsg
