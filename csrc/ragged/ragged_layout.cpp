#include "ragged/ragged_layout.h"

#include <cstring>

#include "device/device.h"
#include "device/runs.h"
#include "launch.h"

namespace tsg {
namespace {

// Calls `body(i, column)` for a team's share of a block of `rows` rows. A single column is walked
// in fixed steps of rows, and the last row is repeated to fill a step. Most blocks then take
// exactly one step, so the branch is predictable.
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

// The part of a ragged row that a padded one holds.
struct Window {
  int64_t first_value;
  int64_t first_slot;
  int64_t count;
};

TSG_HOST_DEVICE inline Window window_of(Indices splits, int64_t row, Padding padding) {
  const int64_t count = smaller(splits[row + 1] - splits[row], padding.length);
  return padding.at_start
             ? Window{splits[row + 1] - count, (row + 1) * padding.length - count, count}
             : Window{splits[row], row * padding.length, count};
}

template <class Word>
TSG_HOST_DEVICE void fill_rows(const Team& team, const Matrix& to, int64_t begin, int64_t end,
                               Word value) {
  Word* __restrict__ cells = to.row<Word>(begin);
  for (const int64_t i : team.share(0, (end - begin) * to.width)) {
    cells[i] = value;
  }
}

// On a CPU, short rows of one column are moved in runs of a fixed size, whatever their lengths:
// a loop that stops at each row's own end is mispredicted once a row.
constexpr int kRun = 16;
constexpr int kFlipRun = 24;
constexpr int64_t kValuesAhead = 512;    // the prefetch distance
constexpr int64_t kLongestInRuns = 128;  // a longer padded row is mostly padding

TSG_HOST_DEVICE inline bool moves_in_runs(const Matrix& from) {
  return Team::kSize == 1 && from.width == 1 && from.row_stride == 1;
}

// Calls `body(begin, end, team)` for ranges of rows. A team takes its rows in order, and so may
// write past the end of any but the last.
template <class Body>
void for_each_range(const Context& context, int64_t rows, int64_t work, const Body& body) {
  constexpr int64_t kRows = Team::kSize == 1 ? 256 : 1;
  for_each_run<kRows>(context, rows, work + rows, body);
}

// Copies at least `count` values, in whole runs of kSize. `kStep` is 1, or -1 to read backwards. A
// run is copied in smaller parts, because an unaligned 64-byte vector always spans two cache lines.
template <class Word, int kStep, int kSize>
TSG_HOST_DEVICE void copy_runs(const Word* __restrict__ source, Word* __restrict__ target,
                               int64_t count) {
  constexpr int kPart = 8;
  int64_t done = 0;
  do {
    for (int part = 0; part < kSize / kPart; ++part, done += kPart) {
      if constexpr (kStep == 1) {  // g++ would make the loop a call to memmove
        memcpy(target + done, source + done, kPart * sizeof(Word));
      } else {
        TSG_EACH_LANE
        for (int64_t i = 0; i < kPart; ++i) {
          target[done + i] = source[kStep * (done + i)];
        }
      }
    }
  } while (done < count);
}

template <class Word, int kStep>
TSG_HOST_DEVICE void copy_rows(const Team& team, const Matrix& from, int64_t first_from,
                               const Matrix& to, int64_t first_to, int64_t count) {
  const Word* __restrict__ source = from.row<Word>(first_from);
  Word* __restrict__ target = to.row<Word>(first_to);
  const int64_t stride = kStep * from.row_stride;
  const int64_t width = to.width;
  share_cells(team, count, width, [=](int64_t i, int64_t column) {
    target[i * width + column] = source[i * stride + column];
  });
}

// Pads the rows [begin, end) of a single column. It reads `length` values for each row, however
// short the row is, so the caller must ensure that those reads stay in bounds.
template <class Word, bool kAtStart>
TSG_HOST_DEVICE void pad_in_runs(const Word* __restrict__ values, const int64_t* splits,
                                 int64_t begin, int64_t end, int32_t length, Word fill,
                                 Word* __restrict__ padded) {
  for (int64_t row = begin; row < end; ++row) {
    const auto count = static_cast<int32_t>(splits[row + 1] - splits[row]);
    const Word* from = values + (kAtStart ? splits[row + 1] - length : splits[row]);
    Word* to = padded + row * length;
    prefetch(padded + smaller(row + 16, end) * length, length * sizeof(Word));
    const auto move_run = [=](int64_t first) {
      const auto border = static_cast<int32_t>((kAtStart ? length - count : count) - first);
      TSG_EACH_LANE
      for (int32_t i = 0; i < kRun; ++i) {
        const Word found = from[first + i];
        to[first + i] = (i < border) != kAtStart ? found : fill;
      }
    };
    for (int64_t first = 0; first < length - kRun; first += kRun) {
      move_run(first);
    }
    move_run(length - kRun);
  }
}

template <class Word>
void pad_as(const Context& context, const Matrix& values, Indices splits, Padding padding,
            const Word* value, const Matrix& padded) {
  const int64_t length = padding.length;
  const int64_t work = padded.rows * padded.width;
  for_each_range(
      context, splits.size - 1, work, [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
        const Word fill = value == nullptr ? 0 : *value;
        if (moves_in_runs(values) && length >= kRun && length <= kLongestInRuns &&
            splits.is_int64 && values.rows <= INT32_MAX && splits[begin] >= length &&
            splits[end] + length <= values.rows) {
          const auto* typed = static_cast<const int64_t*>(splits.data);
          const Word* from = values.row<Word>(0);
          Word* to = padded.row<Word>(0);
          return padding.at_start
                     ? pad_in_runs<Word, true>(from, typed, begin, end, int32_t(length), fill, to)
                     : pad_in_runs<Word, false>(from, typed, begin, end, int32_t(length), fill, to);
        }
        for (int64_t row = begin; row < end; ++row) {
          const Window kept = window_of(splits, row, padding);
          fill_rows<Word>(team, padded, row * length, kept.first_slot, fill);
          copy_rows<Word, 1>(team, values, kept.first_value, padded, kept.first_slot, kept.count);
          fill_rows<Word>(team, padded, kept.first_slot + kept.count, (row + 1) * length, fill);
        }
      });
}

// The inverse of pad_in_runs. It stops at a row that was truncated, or whose run could overshoot
// the range, and returns that row for the general path.
template <class Word>
TSG_HOST_DEVICE int64_t unpad_in_runs(const Word* __restrict__ padded, Indices splits, int64_t row,
                                      int64_t end, Padding padding, Word* __restrict__ values) {
  const int64_t room = splits[end] - kRun;
  const int64_t rows = splits.size - 1;
  const int64_t size = splits[rows];
  for (; row < end - 2 && splits[row + 1] <= room; ++row) {
    const int64_t count = splits[row + 1] - splits[row];
    if (count > padding.length) {
      break;
    }
    const Word* from =
        padded + row * padding.length + (padding.at_start ? padding.length - count : 0);
    prefetch(from + smaller<int64_t>(32, rows - 1 - row) * padding.length, 1);
    prefetch(values + smaller(splits[row] + kValuesAhead, size), 1);
    copy_runs<Word, 1, kRun>(from, values + splits[row], count);
  }
  return row;
}

template <class Word>
void unpad_as(const Context& context, const Matrix& padded, Indices splits, Padding padding,
              const Matrix& values) {
  const int64_t work = values.rows * values.width;
  for_each_range(
      context, splits.size - 1, work, [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
        for (int64_t row = begin; row < end; ++row) {
          if (moves_in_runs(padded) && padding.length >= kRun / 2) {
            row =
                unpad_in_runs(padded.row<Word>(0), splits, row, end, padding, values.row<Word>(0));
          }
          const Window kept = window_of(splits, row, padding);
          copy_rows<Word, 1>(team, padded, kept.first_slot, values, kept.first_value, kept.count);
          if (splits[row + 1] - splits[row] > kept.count) {
            fill_rows<Word>(team, values, splits[row], kept.first_value, 0);
            fill_rows<Word>(team, values, kept.first_value + kept.count, splits[row + 1], 0);
          }
        }
      });
}

// Reverses rows in fixed-size runs. It stops at a row whose run could overshoot the range, and
// returns that row for the general path.
template <class Word>
TSG_HOST_DEVICE int64_t flip_in_runs(const Word* __restrict__ values, int64_t size, Indices splits,
                                     int64_t row, int64_t end, Word* __restrict__ out) {
  const int64_t room = splits[end] - kFlipRun;
  for (; splits[row + 1] <= room; ++row) {
    // The processor's own prefetching loses track of reads that go back and forth.
    const int64_t ahead = smaller(splits[row] + kValuesAhead, size);
    prefetch(values + ahead, 1);
    prefetch(out + ahead, 1);
    copy_runs<Word, -1, kFlipRun>(values + splits[row + 1] - 1, out + splits[row],
                                  splits[row + 1] - splits[row]);
  }
  return row;
}

template <class Word>
void flip_as(const Context& context, const Matrix& values, Indices splits, const Matrix& out) {
  const int64_t work = values.rows * values.width;
  for_each_range(
      context, splits.size - 1, work, [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
        for (int64_t row = begin; row < end; ++row) {
          if (moves_in_runs(values) && splits[row] >= kFlipRun) {
            row =
                flip_in_runs(values.row<Word>(0), values.rows, splits, row, end, out.row<Word>(0));
          }
          const int64_t last = larger<int64_t>(splits[row + 1] - 1, 0);
          copy_rows<Word, -1>(team, values, last, out, splits[row], splits[row + 1] - splits[row]);
        }
      });
}

template <class Predicate>
std::optional<int64_t> first_row(const Context& context, int64_t rows, const Predicate& holds) {
  const auto found = zeroed<int64_t>(context, 1);
  find_first(context, rows, found.get(), holds);
  const int64_t from_end = read_value(context, found.get());
  return from_end == 0 ? std::nullopt : std::optional(rows - from_end);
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

std::optional<int64_t> first_row_longer(const Context& context, Indices splits, int64_t length) {
  return first_row(context, splits.size - 1, [=] TSG_HOST_DEVICE(int64_t row) {
    return splits[row + 1] - splits[row] > length;
  });
}

void pad_rows(const Context& context, const Matrix& values, Indices splits, Padding padding,
              const void* value, const Matrix& padded) {
  if (padded.width == 0) {
    return;
  }
  with_word_type(values.element_bytes, [&]<class Word>() {
    pad_as(context, values, splits, padding, static_cast<const Word*>(value), padded);
  });
}

void unpad_rows(const Context& context, const Matrix& padded, Indices splits, Padding padding,
                const Matrix& values) {
  if (values.width == 0) {
    return;
  }
  with_word_type(values.element_bytes,
                 [&]<class Word>() { unpad_as<Word>(context, padded, splits, padding, values); });
}

void flip_rows(const Context& context, const Matrix& values, Indices splits, const Matrix& out) {
  if (out.width > 0) {
    with_word_type(values.element_bytes,
                   [&]<class Word>() { flip_as<Word>(context, values, splits, out); });
  }
}

std::optional<int64_t> positions_at(const Context& context, Indices splits, int64_t index,
                                    Indices out) {
  return first_row(context, out.size, [=] TSG_HOST_DEVICE(int64_t row) {
    const int64_t length = splits[row + 1] - splits[row];
    const bool is_short = index >= length || index < -length;
    out.set(row, is_short ? 0 : splits[index < 0 ? row + 1 : row] + index);
    return is_short;
  });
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

std::optional<int64_t> first_difference(const Context& context, Indices a, Indices b) {
  return first_row(context, a.size, [=] TSG_HOST_DEVICE(int64_t i) { return a[i] != b[i]; });
}

}  // namespace tsg
