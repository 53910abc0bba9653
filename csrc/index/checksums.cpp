#include "index/checksums.h"

#include "core/random.h"
#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

// One term of a row's checksum: an element's bits times an odd 64-bit factor. An odd factor is
// invertible, so any change to a single float32 changes the sum.
template <class Bits>
TSG_HOST_DEVICE uint64_t product(Bits bits, uint64_t factor) {
  const uint64_t value = Bits(bits << 1) == 0 ? 0 : bits;
  return (sizeof(Bits) == 8 && value != 0 ? scramble(value) : value) * factor;
}

// kWidth is the width, if it is known: a loop of unknown length costs more than a short row.
template <class Bits, int kWidth>
void checksums_of(const Context& context, const Matrix& table, RowIds ids, const uint64_t* factors,
                  int64_t* out) {
  for_each_row(
      context, table.rows, table.rows * table.width / 4, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
        const auto* row = table.row<const char>(0) + i * table.row_stride * int64_t{sizeof(Bits)};
        prefetch(row + 2048, smaller<uint64_t>(kWidth * sizeof(Bits), 512));
        const uint64_t sum = team.wrapping_sum(kWidth > 0 ? kWidth : table.width, [&](int64_t j) {
          return product(reinterpret_cast<const Bits*>(row)[j], factors[j]);
        });
        const uint64_t id =
            ids.listed.present() ? ids.listed[i] : ids.first + uint64_t(i) * ids.step;
        if (team.leads()) {
          out[i] = sum == 0 ? 0 : static_cast<int64_t>(scramble(sum + id * 0xd6e8feb86659fd93));
        }
      });
}

template <class Bits, int kWidth = 32>
void checksums_by_width(const Context& context, const Matrix& table, RowIds ids,
                        const uint64_t* factors, int64_t* out) {
  if constexpr (kWidth > 0) {
    if (table.width != kWidth) {
      return checksums_by_width<Bits, kWidth / 2>(context, table, ids, factors, out);
    }
  }
  checksums_of<Bits, kWidth>(context, table, ids, factors, out);
}

}  // namespace

void row_checksums(const Context& context, const Matrix& table, RowIds ids, int64_t* out) {
  std::vector<uint64_t> by_column(table.rows > 0 ? table.width : 0);
  for (size_t column = 0; column < by_column.size(); ++column) {
    by_column[column] = scramble(column) | 1;
  }
  const auto factors = upload(context, by_column);
  if (table.element_bytes == 4) {
    checksums_by_width<uint32_t>(context, table, ids, factors.get(), out);
  } else if (table.element_bytes == 2) {
    checksums_by_width<uint16_t>(context, table, ids, factors.get(), out);
  } else {
    checksums_of<uint64_t, 0>(context, table, ids, factors.get(), out);
  }
}

}  // namespace tsg
