#include "features/features.h"

#include <algorithm>

#include "core/decimals.h"
#include "core/limits.h"
#include "device/device.h"
#include "device/runs.h"
#include "features/modulus.h"
#include "launch.h"
#include "lookup/indexing.h"

namespace tsg {
namespace {

constexpr int64_t kHashWork = 8;   // the cost of one value, for dividing work among threads
constexpr int64_t kHashRun = 256;  // values that one team takes

TSG_HOST_DEVICE Text text_at(const Column& strings, int64_t i) {
  return {strings.bytes + strings.splits[i], strings.splits[i + 1] - strings.splits[i]};
}

struct Bucketer {
  Modulus bins;  // not counting the bin that is reserved for the mask
  Text mask;     // the value that goes to bin 0; a size of -1 means that there is none
  bool salted;
  hashing::Pair salt;

  TSG_HOST_DEVICE bool is_masked(Text text) const {
    bool same = text.size == mask.size;
    for (int64_t i = 0; same && i < text.size; ++i) {
      same = text.bytes[i] == mask.bytes[i];
    }
    return same;
  }

  TSG_HOST_DEVICE int64_t operator()(Text text) const {
    const uint64_t bin = bins(salted ? sip_hash(text, salt) : fingerprint64(text));
    return static_cast<int64_t>(mask.size < 0 ? bin : is_masked(text) ? 0 : bin + 1);
  }
};

// Calls `body(i)` for each i in [0, count). Each call handles `each` values.
template <class Body>
void for_each_value(const Context& context, int64_t count, const Body& body, int64_t each = 1) {
  for_each_run<kHashRun>(context, count, count * each * kHashWork,
                         [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
                           for (const int64_t i : team.share(begin, end)) {
                             body(i);
                           }
                         });
}

struct HashValue {
  Column column;
  Bucketer bucket;
  int64_t* out;

  TSG_HOST_DEVICE void operator()(int64_t i) const {
    out[i] = column.integers.present()
                 ? bucket(Digits(column.integers[i], column.is_unsigned).text())
                 : bucket(text_at(column, i));
  }
};

// The fast path of HashValue, for strings with no mask or salt. It takes kLanes strings at a time,
// and hashes them in parallel lanes if they all have 8 to 16 bytes, as most ids do.
template <class Offset>
struct HashStrings {
  static constexpr int kLanes = Team::kSize == 1 ? 32 : 1;  // a GPU has a thread for each string
  const uint8_t* bytes;
  const Offset* splits;
  int64_t count;
  Modulus bins;
  int64_t* out;

  TSG_HOST_DEVICE static bool have_two_words(const Offset* own) {
    int others = 0;
    for (int i = 0; i < kLanes; ++i) {
      others |= own[i + 1] - own[i] < 8 || own[i + 1] - own[i] > 16 ? 1 : 0;
    }
    return others == 0;
  }

  TSG_HOST_DEVICE void operator()(int64_t group) const {
    const int64_t first = group * kLanes;
    const Offset* own = splits + first;
    if (first + kLanes > count || !have_two_words(own)) {
      for (int64_t i = first; i < smaller(count, first + kLanes); ++i) {
        out[i] = int64_t(bins(fingerprint64({bytes + splits[i], splits[i + 1] - splits[i]})));
      }
      return;
    }
    uint64_t words[kLanes];
    uint64_t lasts[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      words[i] = Text{bytes, 0}.word(own[i]);
      lasts[i] = Text{bytes, own[i + 1]}.from_end(8);
    }
    TSG_EACH_LANE
    for (int i = 0; i < kLanes; ++i) {
      words[i] = hashing::of_two_words(words[i], lasts[i], own[i + 1] - own[i]);
    }
    for (int i = 0; i < kLanes; ++i) {
      out[first + i] = int64_t(bins(words[i]));
    }
  }
};

struct ReadNumber {
  Column strings;
  uint8_t point;
  double empty;
  double* out;

  TSG_HOST_DEVICE void operator()(int64_t i) const {
    const Text text = text_at(strings, i);
    out[i] = text.size == 0 ? empty : NumberReader(text).read(point);
  }
};

struct CrossValue {
  const Bags* columns;
  int64_t num_columns;
  const int64_t* splits;
  const int32_t* row_of;
  uint64_t key;
  Modulus bins;
  int64_t* out;

  // The last column changes fastest.
  TSG_HOST_DEVICE void operator()(int64_t i) const {
    uint64_t hash = key;
    const int64_t row = row_of[i];
    auto rest = static_cast<uint32_t>(i - splits[row]);
    auto repeats = static_cast<uint32_t>(splits[row + 1] - splits[row]);
    for (int64_t c = 0; c < num_columns; ++c) {
      const int64_t begin = columns[c].begin(row);
      repeats /= static_cast<uint32_t>(columns[c].end(row) - begin);
      hash = extend_hash(hash, columns[c].ids[begin + rest / repeats]);
      rest %= repeats;
    }
    out[i] = static_cast<int64_t>(bins(hash));
  }
};

// The fast path for columns that all have one value per row. A run of rows is hashed column by
// column, in loops that vectorise.
void cross_rows(const Context& context, const Bags* columns, int64_t num_columns, int64_t rows,
                uint64_t key, Modulus bins, int64_t* out) {
  const int64_t work = rows * num_columns * kHashWork / 2;
  for_each_run<kHashRun>(
      context, rows, work, [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
        const Stride own = team.share(begin, end);
        for (int64_t c = 0; c < num_columns; ++c) {
          const Indices values = columns[c].ids;
          for (const int64_t i : own) {
            out[i] = static_cast<int64_t>(extend_hash(c == 0 ? key : out[i], values[i]));
          }
        }
        for (const int64_t i : own) {
          out[i] = static_cast<int64_t>(bins(out[i]));
        }
      });
}

void count_products(const Context& context, const Bags* columns, int64_t num_columns, int64_t rows,
                    int64_t* counts) {
  for_each(context, rows + 1, [=] TSG_HOST_DEVICE(int64_t row) {
    int64_t product = row < rows ? 1 : 0;
    for (int64_t c = 0; product > 0 && c < num_columns; ++c) {
      product = smaller(product * (columns[c].end(row) - columns[c].begin(row)), kMaxIds + 1);
    }
    counts[row] = product;
  });
}

}  // namespace

void hash_column(const Context& context, const Column& column, const Hashing& how, int64_t* out) {
  const bool masks = how.mask && how.num_bins > 1;
  Bucketer bucket{Modulus(how.num_bins - (masks ? 1 : 0)),
                  {nullptr, -1},
                  how.salt.has_value(),
                  how.salt.value_or(hashing::Pair{})};
  if (column.splits.present() && !masks && !how.salt) {
    return column.splits.typed([&]<class Offset>(const Offset* splits) {
      const HashStrings<Offset> hash{column.bytes, splits, column.count, bucket.bins, out};
      for_each_value(context, divide_up(column.count, HashStrings<Offset>::kLanes), hash,
                     HashStrings<Offset>::kLanes);
    });
  }
  Scratch<uint8_t> mask;
  if (how.mask && masks) {
    mask = upload(context, std::vector<uint8_t>(how.mask->begin(), how.mask->end()));
    bucket.mask = {mask.get(), std::ssize(*how.mask)};
  }
  for_each_value(context, column.count, HashValue{column, bucket, out});
}

void read_numbers(const Context& context, const Column& strings, char point, double empty,
                  double* out) {
  for_each_value(context, strings.count, ReadNumber{strings, uint8_t(point), empty, out});
}

Cross::Cross(const Context& context, const std::vector<Bags>& columns)
    : context_(&context),
      columns_(upload(context, columns)),
      num_columns_(std::ssize(columns)),
      rows_(columns[0].num_bags),
      one_a_row_(std::ranges::all_of(columns, [](const Bags& column) {
        return !column.offsets.present() && column.bag_size == 1;
      })) {}

int64_t Cross::count(int64_t* splits) const {
  if (one_a_row_) {
    write_offsets(*context_, single_entry_bags(rows_), Indices(splits, rows_ + 1));
    return rows_;
  }
  count_products(*context_, columns_.get(), num_columns_, rows_, splits);
  exclusive_scan(*context_, splits, rows_ + 1);
  return read_value(*context_, splits + rows_);
}

void Cross::write(const int64_t* splits, int64_t total, uint64_t key, int64_t num_bins,
                  int64_t* out) const {
  const Modulus bins(num_bins == 0 ? INT64_MAX : num_bins);
  if (one_a_row_) {
    return cross_rows(*context_, columns_.get(), num_columns_, rows_, key, bins, out);
  }
  const auto row_of = context_->scratch<int32_t>(total);
  Bags result = single_entry_bags(rows_);
  result.num_ids = total;
  result.offsets = Indices(const_cast<int64_t*>(splits), rows_ + 1);
  bag_of_each_entry(*context_, result, Indices(row_of.get(), total));
  for_each_value(*context_, total,
                 CrossValue{columns_.get(), num_columns_, splits, row_of.get(), key, bins, out});
}

}  // namespace tsg
