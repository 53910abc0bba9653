#include <algorithm>
#include <array>
#include <span>

#include "core/error.h"
#include "serving/index_edits.h"

namespace tsg {
namespace {

using ChangedIds = std::span<const ChangedId>;

uint32_t mark_of(int64_t thing) {
  return 0x80000000U >> thing % kMarksPerWord;
}

int64_t first_below(CompactWord word) {
  return int64_t{word.end} - std::popcount(word.marks);
}

// Returns the free ranges between the ranges that `words` point to. Position 0 is reserved for
// zeros, and is never free.
FreeRanges gaps_between(std::vector<CompactWord> words, int64_t size) {
  if (!std::ranges::is_sorted(words, {}, &CompactWord::end)) {
    std::ranges::sort(words, {}, &CompactWord::end);
  }
  FreeRanges gaps(words.empty() ? 1 : words.back().end);
  require(gaps.end() <= size,
          "its bitmap is damaged: it points past the end; compact the trained model again");
  int64_t used = 1;
  for (const CompactWord word : words) {
    require(first_below(word) >= used,
            "its bitmap is damaged: two ids share a place; compact the trained model again");
    gaps.release(used, first_below(word) - used);
    used = word.end;
  }
  return gaps;
}

// Frees the word's range, allocates a range for `marks`, and returns the new word.
CompactWord relocate(FreeRanges& ranges, CompactWord word, uint32_t marks) {
  ranges.release(first_below(word), std::popcount(word.marks));
  const int64_t end = ranges.take(std::popcount(marks)) + std::popcount(marks);
  require(end <= INT32_MAX, "it would have more than ", INT32_MAX, " rows; split the table");
  return {marks, marks == 0 ? 0 : static_cast<uint32_t>(end)};
}

// Removes from `ids`, and returns, the leading ids that have the same quotient by `divisor`.
ChangedIds take_group(ChangedIds& ids, int64_t divisor) {
  size_t count = 1;
  while (count < ids.size() && ids[count].id / divisor == ids[0].id / divisor) {
    ++count;
  }
  return std::exchange(ids, ids.subspan(count)).first(count);
}

CompactWord edit_run(FreeRanges& free_rows, CompactWord old, ChangedIds ids, RowEdits& rows) {
  uint32_t changed = 0;
  uint32_t written = 0;
  for (const auto [id, source] : ids) {
    changed |= mark_of(id);
    written |= source == ChangedId::kDropped ? 0 : mark_of(id);
  }
  const uint32_t kept = old.marks & ~changed;
  const bool stays = (kept | written) == old.marks;
  const CompactWord word = stays ? old : relocate(free_rows, old, kept | written);
  for (const auto [id, source] : ids) {
    if (source != ChangedId::kDropped) {
      rows.written.add(word.position_below(id), source);
    }
  }
  for (int64_t id = 0; !stays && id < kMarksPerWord; ++id) {
    if ((kept & mark_of(id)) != 0 && word.position_below(id) != old.position_below(id)) {
      rows.moved.add(word.position_below(id), old.position_below(id));
    }
  }
  return word;
}

}  // namespace

BitmapEditor::BitmapEditor(const CompactIndex& index) {
  std::vector<CompactWord> used;
  const int64_t coarse_words = divide_up(int64_t(index.num_embeddings), kIdsPerCoarseWord);
  const auto has_marks = [](CompactWord word) { return word.marks != 0; };
  std::copy_if(index.coarse, index.coarse + coarse_words, std::back_inserter(used), has_marks);
  free_words_ = gaps_between(used, int64_t(index.fine_words));
  std::vector<CompactWord> runs;
  for (const CompactWord word : used) {
    std::copy_if(index.fine + first_below(word), index.fine + word.end, std::back_inserter(runs),
                 has_marks);
  }
  free_rows_ = gaps_between(std::move(runs), int64_t(index.stored_rows));
}

BitmapEdits BitmapEditor::edit(const CompactIndex& index, const std::vector<ChangedId>& ids) {
  BitmapEdits result;
  for (ChangedIds rest = ids; !rest.empty();) {
    ChangedIds group = take_group(rest, kIdsPerCoarseWord);
    const int64_t number = group[0].id / kIdsPerCoarseWord;
    const CompactWord old = index.coarse[number];
    std::array<CompactWord, kMarksPerWord> runs{};
    for (int64_t run = 0; run < kMarksPerWord; ++run) {
      runs[run] = index.fine_word(old.position_below(run));
    }
    while (!group.empty()) {
      const ChangedIds own = take_group(group, kMarksPerWord);
      CompactWord& run = runs[own[0].id / kMarksPerWord % kMarksPerWord];
      run = edit_run(free_rows_, run, own, result.rows);
    }
    uint32_t marks = 0;
    for (int64_t run = 0; run < kMarksPerWord; ++run) {
      marks |= runs[run].marks == 0 ? 0 : mark_of(run);
    }
    const CompactWord word = marks == old.marks ? old : relocate(free_words_, old, marks);
    if (marks != old.marks) {
      result.coarse.edits[number] = bits_as<int64_t>(word);
    }
    for (int64_t run = 0; run < kMarksPerWord; ++run) {
      const uint32_t position = word.position_below(run);
      const auto bits = bits_as<int64_t>(runs[run]);
      if (position > 0 && (marks != old.marks || bits != bits_as<int64_t>(index.fine[position]))) {
        result.fine.edits[position] = bits;
      }
    }
  }
  return result;
}

}  // namespace tsg
