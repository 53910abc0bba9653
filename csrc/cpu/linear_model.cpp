#include "index/linear_model.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "cpu/isa.h"
#include "cpu/tasks.h"

namespace tsg {
namespace {

// A CompactIndex flattened to one level, with the fine word of every run looked up in advance. That
// saves two fifths of the time per id. Each thread builds its own copy, because reading another
// core's costs more than it saves.
struct FlatIndex {
  const CompactWord* words;
  uint64_t num_embeddings;
  uint64_t stored_rows;

  CompactWord word_of(uint64_t run) const { return words[run]; }
};

constexpr int64_t kMaxFlatWords = 1 << 16;  // so that a flat index stays in a core's own cache

Scratch<CompactWord> flatten(const Context& context, const CompactIndex& index, int64_t runs) {
  auto words = context.scratch<CompactWord>(runs);
  vectorized([index, runs, flat = words.get()]<int>() {
    std::fill_n(flat, runs, index.fine_word(0));
    for (int64_t first = 0; first < runs; first += kMarksPerWord) {
      const CompactWord coarse = index.coarse[first / kMarksPerWord];
      uint32_t position = coarse.end;
      for (uint32_t marks = coarse.marks; marks != 0; marks &= marks - 1) {
        flat[first + kMarksPerWord - 1 - std::countr_zero(marks)] = index.fine_word(--position);
      }
    }
  });
  return words;
}

template <class Index>
bool sum_range(const Index& index, const float* rows, const Bags& bags, int64_t begin, int64_t end,
               float* out) {
  bool found_all = true;
  bags.ids.typed([&](const auto* ids) {
    vectorized([=, &found_all]<int>() {
      for (int64_t bag = begin; bag < end; ++bag) {
        if (!sum_linear_bag(index, rows, bags, ids, bag, out)) {
          found_all = false;
          return;
        }
      }
    });
  });
  return found_all;
}

}  // namespace

void sum_linear_model(const Context& context, const CompactIndex& index, const float* rows,
                      const Bags& bags, float* out, int64_t* missed) {
  const int64_t work = bags.num_bags + 4 * bags.num_ids;
  const int64_t threads = smaller(count_tasks(context, work), available_threads(context));
  const int64_t runs = divide_up(int64_t(index.num_embeddings), kIdsPerCoarseWord) * kMarksPerWord;
  // Flattening one word costs no more than it then saves on one id, so it pays if each thread has
  // at least as many ids as there are words.
  const bool worth_flattening = runs <= smaller(kMaxFlatWords, bags.num_ids / threads);
  std::vector<Scratch<CompactWord>> flat_words(worth_flattening ? threads : 0);
  std::atomic<bool> found_all{true};
  const auto sum = [&](const auto& own_index, int64_t begin, int64_t end) {
    if (!sum_range(own_index, rows, bags, begin, end, out)) {
      found_all = false;
    }
  };
  run_ranges_on_threads(
      context, bags.num_bags, work, [&](int64_t begin, int64_t end, int64_t thread) {
        if (!worth_flattening) {
          return sum(index, begin, end);
        }
        Scratch<CompactWord>& words = flat_words[thread];
        words = words ? words : flatten(context, index, runs);
        sum(FlatIndex{words.get(), index.num_embeddings, index.stored_rows}, begin, end);
      });
  *missed = found_all ? 0 : 1;
}

}  // namespace tsg
