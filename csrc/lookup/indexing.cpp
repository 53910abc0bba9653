#include "lookup/indexing.h"

#include <optional>

#include "device/device.h"
#include "device/runs.h"
#include "launch.h"

namespace tsg {
namespace {

template <class Word>
void gather_rows_as(const Context& context, const Matrix& table, Indices ids, const Matrix& out) {
  for_each_cell(context, out.rows, out.width, [=] TSG_HOST_DEVICE(int64_t i, Stride columns) {
    constexpr int64_t kRowsAhead = 12;
    const int64_t later_id = ids.or_position(smaller(i + kRowsAhead, out.rows - 1));
    prefetch(table.row<Word>(later_id), table.width * sizeof(Word));
    const int64_t id = ids.or_position(i);
    Word* __restrict__ to = out.row<Word>(i);
    if (Team::kSize > 1 && id < 0) {
      for (const int64_t column : columns) {
        to[column] = {};
      }
      return;
    }
    for (const int64_t column : columns) {
      to[column] = table.at<Word>(id, column);
    }
  });
}

// What a GPU's lane moves with one instruction.
struct alignas(16) WideWord {
  uint64_t low;
  uint64_t high;
};

// Returns a view of the same rows as WideWords, if their alignment and strides allow it.
std::optional<Matrix> in_wide_words(Matrix matrix) {
  constexpr int64_t kBytes = sizeof(WideWord);
  const int64_t each = kBytes / matrix.element_bytes;
  if (matrix.column_stride != 1 || matrix.width % each != 0 || matrix.row_stride % each != 0 ||
      reinterpret_cast<uintptr_t>(matrix.data) % kBytes != 0) {
    return std::nullopt;
  }
  matrix.element_bytes = kBytes;
  matrix.width /= each;
  matrix.row_stride /= each;
  return matrix;
}

template <class Word>
void pool_integers_as(const Context& context, const Matrix& table, const Bags& bags,
                      const Matrix& out) {
  for_each_cell(context, out.rows, out.width, [=] TSG_HOST_DEVICE(int64_t bag, Stride columns) {
    for (const int64_t column : columns) {
      uint64_t total = 0;
      for (int64_t j = bags.begin(bag); j < bags.end(bag); ++j) {
        total += table.at<Word>(bags.ids.or_position(j), column);
      }
      out.at<Word>(bag, column) = static_cast<Word>(total);
    }
  });
}

}  // namespace

void copy_indices(const Context& context, Indices from, Indices to) {
  for_each(context, to.size, [=] TSG_HOST_DEVICE(int64_t i) { to.set(i, from[i]); });
}

void write_offsets(const Context& context, const Bags& bags, Indices out) {
  if (bags.offsets.present()) {
    copy_indices(context, bags.offsets, out);
    return;
  }
  const int64_t size = bags.bag_size;
  for_each(context, out.size, [=] TSG_HOST_DEVICE(int64_t bag) { out.set(bag, bag * size); });
}

void offsets_from_segment_ids(const Context& context, Indices segment_ids, Indices offsets) {
  const int64_t count = segment_ids.size;
  // Position j opens every segment after the previous id up to its own; the end opens the rest.
  for_each(context, count + 1, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t last = j == count ? offsets.size - 1 : segment_ids[j];
    for (int64_t segment = j == 0 ? 0 : segment_ids[j - 1] + 1; segment <= last; ++segment) {
      offsets.set(segment, j);
    }
  });
}

void bag_of_each_entry(const Context& context, const Bags& bags, Indices out) {
  for_each_row(context, bags.num_bags, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
    for (const int64_t j : team.share(bags.begin(bag), bags.end(bag))) {
      out.set(j, bag);
    }
  });
}

int64_t largest_index(const Context& context, Indices values) {
  constexpr int64_t kBlock = 4096;
  const auto memory = zeroed<int64_t>(context, 1);
  int64_t* largest = memory.get();
  for_each_run<kBlock>(context, values.size, values.size,
                       [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
                         int64_t found = 0;
                         for (const int64_t i : team.share(begin, end)) {
                           found = larger(found, values[i]);
                         }
                         atomic_max(largest, found);
                       });
  return read_value(context, largest);
}

void gather_rows(const Context& context, const Matrix& table, Indices ids, const Matrix& out) {
  if constexpr (Team::kSize > 1) {
    if (const auto from = in_wide_words(table), to = in_wide_words(out); from && to) {
      return gather_rows_as<WideWord>(context, *from, ids, *to);
    }
  }
  with_word_type(table.element_bytes,
                 [&]<class Word>() { gather_rows_as<Word>(context, table, ids, out); });
}

void pool_integers(const Context& context, const Matrix& table, const Bags& bags,
                   const Matrix& out) {
  with_word_type(table.element_bytes,
                 [&]<class Word>() { pool_integers_as<Word>(context, table, bags, out); });
}

}  // namespace tsg
