#include "index/new_rows.h"

#include "launch.h"

namespace tsg {
namespace {

// Box and Muller's transform. The C library's log and cos would not vectorise, and differ between
// systems. These series are good to about 1e-6.
TSG_HOST_DEVICE float normal_from(uint64_t bits) {
  const float uniform = (static_cast<float>(int32_t(bits >> 40)) + 0.5F) * 0x1p-24F;
  const auto raw = bits_as<int32_t>(uniform);
  const int32_t power = (raw - 0x3f3504f3) >> 23;  // leaves a factor within sqrt(2) of 1
  const auto near_one = bits_as<float>(raw - power * (1 << 23));
  const float z = (near_one - 1) / (near_one + 1);
  const float zz = z * z;
  const float logarithm = static_cast<float>(power) * 0.69314718F +
                          2 * z * (1 + zz * (1 / 3.0F + zz * (1 / 5.0F + zz / 7)));
  // Half a turn of a sine has the same values as a whole turn of a cosine.
  const float x =
      (static_cast<float>(int32_t(bits & 0xffffff)) - 0x1p23F) * (3.14159265F * 0x1p-24F);
  const float xx = x * x;
  const float tail = 1 - xx * (1 / 42.0F) * (1 - xx * (1 / 72.0F) * (1 - xx * (1 / 110.0F)));
  return std::sqrt(-2 * logarithm) * x * (1 - xx * (1 / 6.0F) * (1 - xx * (1 / 20.0F) * tail));
}

template <class T>
void draw_rows_as(const Context& context, const Matrix& table, const KeySlot* added, int64_t count,
                  uint64_t seed, Sum<T> deviation) {
  for_each_cell(context, count, table.width, [=] TSG_HOST_DEVICE(int64_t i, Stride columns) {
    if (added[i].row() < 0) {
      return;
    }
    const uint64_t row_seed = scramble(scramble(seed) ^ scramble(added[i].key));
    T* row = table.row<T>(added[i].row());
    for (const int64_t column : columns) {
      row[column * table.column_stride] =
          T(deviation * normal_from(scramble(row_seed + column)) + 0);
    }
  });
}

template <class T>
void fill_rows_as(const Context& context, const Matrix& state, const KeySlot* added, int64_t count,
                  T value) {
  for_each_cell(context, count, state.width, [=] TSG_HOST_DEVICE(int64_t i, Stride columns) {
    if (added[i].row() < 0) {
      return;
    }
    for (const int64_t column : columns) {
      state.at<T>(added[i].row(), column) = value;
    }
  });
}

}  // namespace

void draw_rows(const Context& context, const Matrix& table, const KeySlot* added, int64_t count,
               uint64_t seed, double deviation) {
  with_float_type(table.dtype, [&]<class T>() {
    draw_rows_as<T>(context, table, added, count, seed, static_cast<Sum<T>>(deviation));
  });
}

void fill_rows(const Context& context, const Matrix& state, const KeySlot* added, int64_t count,
               double value) {
  with_float_type(state.dtype, [&]<class T>() {
    fill_rows_as<T>(context, state, added, count, T(static_cast<Sum<T>>(value)));
  });
}

}  // namespace tsg
