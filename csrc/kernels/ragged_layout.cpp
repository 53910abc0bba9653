#include "kernels/ragged_layout.h"

#include "kernels/device.h"
#include "launch.h"

namespace tsg {
namespace {

// Calls `body(i, column)` for a team's share of a block of `rows` rows. One column goes along the
// rows in fixed steps, repeating the last: most blocks then take one step, which is predictable.
template <class Body>
TSG_HOST_DEVICE void share_cells(const Team& team, int64_t rows, int64_t width, const Body& body) {
  if (width == 1) {
    constexpr int64_t kStep = 8;
    for (const int64_t step : team.share(0, divide_up(rows, kStep))) {
      for (int64_t i = 0; i < kStep; ++i) {
        body(smaller(step * kStep + i, rows - 1), 0);
      }
    }
    return;
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (const int64_t column : team.share(0, width)) {
      body(i, column);
    }
  }
}

template <class Word>
void repeat_as(const Context& context, const Matrix& rows, Indices splits, const Matrix& out) {
  for_each_row(
      context, rows.rows, out.rows * out.width, [=] TSG_HOST_DEVICE(int64_t row, Team team) {
        const Word* __restrict__ from = rows.row<Word>(row);
        Word* __restrict__ to = out.row<Word>(splits[row]);
        const int64_t width = out.width;
        share_cells(team, splits[row + 1] - splits[row], width,
                    [=](int64_t i, int64_t column) { to[i * width + column] = from[column]; });
      });
}

template <class T>
void average_as(const Context& context, const Matrix& rows, Indices splits, const Matrix& out) {
  for_each_row(context, rows.rows, out.rows * out.width,
               [=] TSG_HOST_DEVICE(int64_t row, Team team) {
                 const T* __restrict__ from = rows.row<T>(row);
                 T* __restrict__ to = out.row<T>(splits[row]);
                 const int64_t width = out.width;
                 const int64_t length = splits[row + 1] - splits[row];
                 const Sum<T> scale = 1 / static_cast<Sum<T>>(length);
                 share_cells(team, length, width, [=](int64_t i, int64_t column) {
                   to[i * width + column] = T(Sum<T>(from[column]) * scale);
                 });
               });
}

template <class Word>
void pad_as(const Context& context, const Matrix& values, Indices splits, int64_t length,
            const Word* padding, const Matrix& padded) {
  const int64_t work = padded.rows * padded.width;
  for_each_row(context, splits.size - 1, work, [=] TSG_HOST_DEVICE(int64_t row, Team team) {
    const int64_t begin = splits[row];
    const int64_t filled = splits[row + 1] - begin;
    const Word fill = padding == nullptr ? 0 : *padding;
    share_cells(team, length, padded.width, [&](int64_t i, int64_t column) {
      padded.row<Word>(row * length + i)[column] =
          i < filled ? values.row<Word>(begin + i)[column] : fill;
    });
  });
}

template <class Word>
void unpad_as(const Context& context, const Matrix& padded, Indices splits, int64_t length,
              const Matrix& values) {
  const int64_t work = values.rows * values.width;
  for_each_row(context, splits.size - 1, work, [=] TSG_HOST_DEVICE(int64_t row, Team team) {
    const int64_t begin = splits[row];
    share_cells(team, splits[row + 1] - begin, values.width, [&](int64_t i, int64_t column) {
      values.row<Word>(begin + i)[column] = padded.row<Word>(row * length + i)[column];
    });
  });
}

}  // namespace

void expand_rows(const Context& context, const Matrix& rows, Indices splits, bool average,
                 const Matrix& out) {
  if (out.rows == 0 || out.width == 0) {
    return;
  }
  if (average) {
    with_float_type(rows.dtype, [&]<class T>() { average_as<T>(context, rows, splits, out); });
  } else {
    with_word_type(rows.element_bytes,
                   [&]<class Word>() { repeat_as<Word>(context, rows, splits, out); });
  }
}

void row_lengths(const Context& context, Indices splits, int64_t* lengths) {
  for_each(context, splits.size - 1, [=] TSG_HOST_DEVICE(int64_t row) {
    lengths[row] = static_cast<int64_t>(uint64_t(splits[row + 1]) - uint64_t(splits[row]));
  });
}

void pad_rows(const Context& context, const Matrix& values, Indices splits, int64_t length,
              const void* padding, const Matrix& padded) {
  if (padded.width == 0) {
    return;
  }
  with_word_type(values.element_bytes, [&]<class Word>() {
    pad_as(context, values, splits, length, static_cast<const Word*>(padding), padded);
  });
}

void unpad_rows(const Context& context, const Matrix& padded, Indices splits, int64_t length,
                const Matrix& values) {
  if (values.width == 0) {
    return;
  }
  with_word_type(values.element_bytes,
                 [&]<class Word>() { unpad_as<Word>(context, padded, splits, length, values); });
}

void taken_splits(const Context& context, Indices splits, Indices index, int64_t* out) {
  for_each(context, index.size + 1, [=] TSG_HOST_DEVICE(int64_t i) {
    out[i] = i == index.size ? 0 : splits[index[i] + 1] - splits[index[i]];
  });
  exclusive_scan(context, out, index.size + 1);
}

void taken_positions(const Context& context, Indices splits, Indices index, const int64_t* taken,
                     Indices out) {
  for_each_row(context, index.size, out.size, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const int64_t shift = splits[index[i]] - taken[i];
    for (const int64_t j : team.share(taken[i], taken[i + 1])) {
      out.set(j, j + shift);
    }
  });
}

int64_t first_difference_from_end(const Context& context, Indices a, Indices b) {
  const auto found = zeroed<int64_t>(context, 1);
  find_first(context, a.size, found.get(), [=] TSG_HOST_DEVICE(int64_t i) { return a[i] != b[i]; });
  return read_value(context, found.get());
}

}  // namespace tsg
