#include "ragged/mask.h"

#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

constexpr int64_t kBits = 64;

void pack(const Context& context, const uint8_t* flags, int64_t count, int64_t num_words,
          uint64_t* words, int64_t* ones) {
  for_each_row(context, num_words + 1, count, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const int64_t first = i * kBits;
    const uint64_t word = team.wrapping_sum(smaller(kBits, count - first), [&](int64_t bit) {
      return uint64_t{flags[first + bit] != 0} << bit;
    });
    if (team.leads()) {
      words[i] = word;
      ones[i] = count_ones(word);
    }
  });
}

// Calls `body(row, place, column)` for each cell of each row that is kept.
template <class Body>
void for_each_kept(const Context& context, const uint64_t* words, const int64_t* kept_before,
                   int64_t num_words, int64_t width, const Body& body) {
  const int64_t work = num_words * kBits * width;
  for_each_row(context, width == 0 ? 0 : num_words, work,
               [=] TSG_HOST_DEVICE(int64_t i, Team team) {
                 int64_t place = kept_before[i];
                 for (uint64_t rest = words[i]; rest != 0; rest &= rest - 1, ++place) {
                   const int64_t row = i * kBits + count_ones(~rest & (rest - 1));
                   if (width > 1) {
                     for (const int64_t column : team.share(0, width)) {
                       body(row, place, column);
                     }
                   } else if (place % Team::kSize == team.lane) {
                     body(row, place, 0);
                   }
                 }
               });
}

template <class Word>
void keep_as(const Context& context, const uint64_t* words, const int64_t* kept_before,
             int64_t num_words, const Matrix& all, const Matrix& kept) {
  for_each_kept(context, words, kept_before, num_words, all.width,
                [=] TSG_HOST_DEVICE(int64_t row, int64_t place, int64_t column) {
                  kept.row<Word>(place)[column] = all.row<Word>(row)[column];
                });
}

template <class Word>
void restore_as(const Context& context, const uint64_t* words, const int64_t* kept_before,
                int64_t num_words, const Matrix& kept, const Matrix& all) {
  for_each_kept(context, words, kept_before, num_words, all.width,
                [=] TSG_HOST_DEVICE(int64_t row, int64_t place, int64_t column) {
                  all.row<Word>(row)[column] = kept.row<Word>(place)[column];
                });
}

}  // namespace

Mask::Mask(const Context& context, const uint8_t* flags, int64_t count)
    : context_(&context),
      num_words_(count / kBits + 1),
      words_(context.scratch<uint64_t>(num_words_ + 1)),
      kept_before_(context.scratch<int64_t>(num_words_ + 1)) {
  pack(context, flags, count, num_words_, words_.get(), kept_before_.get());
  exclusive_scan(context, kept_before_.get(), num_words_ + 1);
}

int64_t Mask::count_kept() const {
  return read_value(*context_, kept_before_.get() + num_words_);
}

void Mask::renumber(Indices positions, Indices out) const {
  const uint64_t* words = words_.get();
  const int64_t* kept_before = kept_before_.get();
  for_each(*context_, out.size, [=] TSG_HOST_DEVICE(int64_t i) {
    const auto position = static_cast<uint64_t>(positions[i]);
    const uint64_t earlier = words[position / kBits] & ((uint64_t{1} << position % kBits) - 1);
    out.set(i, kept_before[position / kBits] + count_ones(earlier));
  });
}

void Mask::keep(const Matrix& all, const Matrix& kept) const {
  with_word_type(all.element_bytes, [&]<class Word>() {
    keep_as<Word>(*context_, words_.get(), kept_before_.get(), num_words_, all, kept);
  });
}

void Mask::restore(const Matrix& kept, const Matrix& all) const {
  zero_bytes(*context_, all.data, all.rows * all.width * all.element_bytes);
  with_word_type(all.element_bytes, [&]<class Word>() {
    restore_as<Word>(*context_, words_.get(), kept_before_.get(), num_words_, kept, all);
  });
}

}  // namespace tsg
