#include "features/encoder.h"

#include "core/limits.h"
#include "device/device.h"
#include "device/runs.h"
#include "features/cell_keys.h"
#include "features/common_cells.h"
#include "features/modulus.h"
#include "launch.h"

namespace tsg {
namespace {

// A team encodes a run of rows one feature at a time, so that it branches on the feature's kind
// once for the whole run. Each row stays with one thread, which can therefore read its own writes.
constexpr int64_t kEncodedRun = Team::kSize == 1 ? cell::kLanes : Team::kSize;
constexpr int64_t kCellWork = 16;
constexpr int64_t kFaultKinds = static_cast<int64_t>(CellFault::kCount);

enum FindingWord : uint8_t { kFirstFault, kHasLists, kFindingWords };

// One thread's rows of a run.
struct OwnRows {
  int64_t first;
  int count;

  TSG_HOST_DEVICE int64_t operator[](int i) const { return first + int64_t{i} * Team::kSize; }
};

struct Keys {
  uint64_t bits[cell::kLanes];
  uint64_t are_read[cell::kLanes];  // as wide as the keys, so that the loops vectorise
};

struct Encoding {
  const Feature* features;
  int64_t num_features;
  int64_t rows;
  int64_t* findings;

  TSG_HOST_DEVICE int64_t place(int64_t row, int64_t f) const { return row * num_features + f; }

  // Records a bad cell. Places are counted from the end, so that atomic_max keeps the earliest.
  TSG_OUT_OF_LINE void report(int64_t row, int64_t f, CellFault fault) const {
    const int64_t from_end = rows * num_features - place(row, f);
    atomic_max(findings + kFirstFault, from_end * kFaultKinds + static_cast<int64_t>(fault));
  }

  // Returns the cell's trimmed text. A cell that is too long or has bad splits is reported, and
  // reads as empty.
  TSG_HOST_DEVICE Text text_of(const Cells& cells, int64_t row, int64_t f) const {
    const int64_t at = cells.first + row * cells.step;
    const int64_t begin = cells.splits[at];
    const int64_t end = cells.splits[at + 1];
    const bool is_inside = begin >= 0 && begin <= end && end <= cells.num_bytes;
    if (!is_inside || end - begin > kMaxCellBytes) {
      report(row, f, is_inside ? CellFault::kTooLong : CellFault::kBadSplits);
      return {cells.bytes, 0};
    }
    return cell::trimmed({cells.bytes + begin, end - begin});
  }

  // Calls `body(text)` with the cell's text. An integer cell is passed as its decimal digits.
  template <class Body>
  TSG_HOST_DEVICE void with_cell(int64_t row, int64_t f, const Body& body) const {
    const Cells& cells = features[f].cells;
    const bool is_text = cells.splits.present();
    const int64_t integer = is_text ? 0 : cells.integers[cells.first + row * cells.step];
    const Digits digits(integer == kNullInteger ? 0 : integer);
    body(is_text ? text_of(cells, row, f) : integer == kNullInteger ? Text{} : digits.text());
  }

  TSG_HOST_DEVICE static bool is_list(const Feature& feature, Text text) {
    return feature.separator_size > 0 || cell::is_marked_list(text);
  }

  TSG_OUT_OF_LINE int64_t count_keys(int64_t row, int64_t f) const {
    const Feature& feature = features[f];
    int64_t count = 1;
    if (feature.column >= 0) {
      with_cell(row, f, [&](Text text) {
        if (feature.kind == FeatureKind::kPairs) {
          count = cell::Pairs(text).count();
        } else if (is_list(feature, text)) {
          count = cell::Items(feature, text).count();
        }
      });
    }
    return feature.last > 0 ? smaller(count, feature.last) : count;
  }

  TSG_HOST_DEVICE void count_row(int64_t row, int64_t* counts) const {
    for (int64_t f = 0; f < num_features; ++f) {
      counts[f] = count_keys(row, f);
    }
    for (int64_t f = 0; f < num_features; ++f) {
      for (int m = 0; m < features[f].num_members; ++m) {
        counts[f] = smaller(counts[f] * counts[features[f].members[m]], kMaxCrossIds + 1);
      }
      if (features[f].num_members > 0 && counts[f] > kMaxCrossIds) {
        report(row, f, CellFault::kLargeCross);
        counts[f] = 0;
      }
    }
  }
};

// Writes the features that read a column, and then the crosses. Until the crosses are written,
// their members' places in `ids` hold keys, which are hashed to ids last.
struct IdWriter : Encoding {
  Modulus bins;
  uint64_t bias;
  const int64_t* splits;
  uint64_t* ids;
  float* weights;

  TSG_HOST_DEVICE int64_t begin(int64_t row, int64_t f) const {
    return splits != nullptr ? splits[place(row, f)] : place(row, f);
  }
  TSG_HOST_DEVICE int64_t end(int64_t row, int64_t f) const { return begin(row, f + 1); }

  TSG_HOST_DEVICE void put(int64_t row, int64_t f, int64_t at, cell::Key key) const {
    const Feature& feature = features[f];
    const bool is_final = !feature.is_crossed && feature.kind != FeatureKind::kValue;
    ids[at] = is_final ? bins(extend_hash(feature.key, key.bits)) : key.bits;
    if (key.fault != CellFault::kNone) {
      report(row, f, key.fault);
    }
  }

  TSG_HOST_DEVICE void write_pairs(int64_t row, int64_t f, Text text) const {
    cell::Pairs pairs(text);
    uint64_t key = 0;
    float weight = 0;
    for (int64_t at = begin(row, f); pairs.next(key, weight); ++at) {
      put(row, f, at, {key});
      weights[at] = weight;
    }
    if (!pairs.is_valid) {
      report(row, f, CellFault::kNotPair);
    }
  }

  TSG_HOST_DEVICE void write_items(int64_t row, int64_t f, Text text) const {
    const Feature& feature = features[f];
    cell::Items items(feature, text);
    const int64_t first = begin(row, f);
    int64_t at = feature.last > 0 ? end(row, f) - items.count() : first;
    for (Text item{}; items.next(item); ++at) {
      if (at >= first) {
        put(row, f, at, cell::read_value(feature, item));
      }
    }
  }

  TSG_OUT_OF_LINE void write_any_keys(int64_t row, int64_t f) const {
    const Feature& feature = features[f];
    with_cell(row, f, [&](Text text) {
      if (feature.kind == FeatureKind::kPairs) {
        write_pairs(row, f, text);
      } else if (!is_list(feature, text)) {
        put(row, f, begin(row, f), cell::read_value(feature, text));
      } else if (splits != nullptr) {
        write_items(row, f, text);
      } else {
        atomic_write(findings + kHasLists, 1);
      }
    });
  }

  // The commonest cells go through short loops that do not branch on a cell's size, which is
  // unpredictable. Loading and hashing are separate loops, because a single loop would wait for
  // each cell's chain of multiplications.

  template <class Offset>
  TSG_HOST_DEVICE static void load_words(const Cells& cells, OwnRows own, cell::Words& words) {
    const Offset* bounds = static_cast<const Offset*>(cells.splits.data) + cells.first;
    const Text text{cells.bytes, cells.num_bytes};
    const int64_t step = cells.step;
    for (int i = 0; i < own.count; ++i) {
      words.load(i, text, bounds[own[i] * step], bounds[own[i] * step + 1]);
    }
  }

  TSG_HOST_DEVICE static void read_common_keys(const Feature& feature, OwnRows own, Keys& keys) {
    const Cells& cells = feature.cells;
    if (!cells.splits.present()) {
      const double median = feature.fitted[0];
      for (int i = 0; i < own.count; ++i) {
        const int64_t integer = cells.integers[cells.first + own[i] * cells.step];
        keys.are_read[i] = cell::read_integer(integer, median, keys.bits[i]);
      }
      return;
    }
    cell::Words words;
    if (cells.splits.is_int64) {
      load_words<int64_t>(cells, own, words);
    } else {
      load_words<int32_t>(cells, own, words);
    }
    if (feature.kind == FeatureKind::kCategory) {
      TSG_EACH_LANE
      for (int i = 0; i < own.count; ++i) {
        keys.are_read[i] = words.read_long_category(i, keys.bits[i]);
      }
      return;
    }
    const double median = feature.fitted[0];
    TSG_EACH_LANE
    for (int i = 0; i < own.count; ++i) {
      keys.are_read[i] = words.read_short_count(i, median, keys.bits[i]);
    }
  }

  // Each feature prefetches its share of the next run's splits, text and ids. The hardware
  // prefetcher does not follow the stride with which they are read, feature by feature.
  TSG_HOST_DEVICE void prefetch_next_run(int64_t f, OwnRows own) const {
    const Cells& cells = features[f].cells;
    const int64_t next = own.first + own.count;
    if (Team::kSize > 1 || next + own.count > rows) {
      return;
    }
    if (splits == nullptr) {
      prefetch(ids + place(next, 0) + f * own.count, own.count * sizeof(*ids));
    }
    if (cells.splits.present()) {
      const int64_t split_bytes = cells.splits.is_int64 ? 8 : 4;
      const int64_t at = next * cells.step + cells.first * own.count;
      prefetch(static_cast<const char*>(cells.splits.data) + at * split_bytes,
               own.count * split_bytes);
      const int64_t begin = cells.splits[own.first * cells.step];
      const int64_t end = cells.splits[next * cells.step];
      if (begin >= 0 && begin <= end && end <= cells.num_bytes - (end - begin)) {
        const int64_t share = (end - begin) / cells.step;
        prefetch(cells.bytes + end + cells.first * share, share);
      }
    }
  }

  TSG_HOST_DEVICE void write_common_keys(int64_t f, OwnRows own) const {
    prefetch_next_run(f, own);
    Keys keys;
    read_common_keys(features[f], own, keys);
    if (const uint64_t start = features[f].key; !features[f].is_crossed) {
      TSG_EACH_LANE
      for (int i = 0; i < own.count; ++i) {
        keys.bits[i] = extend_hash(start, keys.bits[i]);
      }
      bins.apply(keys.bits, own.count);
    }
    uint64_t* const out = ids + f;
    const int64_t width = num_features;
    uint64_t are_all_read = 1;
    for (int i = 0; splits == nullptr && i < own.count; ++i) {
      out[own[i] * width] = keys.bits[i];
      are_all_read &= keys.are_read[i];
    }
    for (int i = 0; (splits != nullptr || are_all_read == 0) && i < own.count; ++i) {
      if (keys.are_read[i] == 0) {
        write_any_keys(own[i], f);
      } else if (splits != nullptr) {
        ids[begin(own[i], f)] = keys.bits[i];
      }
    }
  }

  TSG_HOST_DEVICE void write_keys(int64_t f, OwnRows own) const {
    const Feature& feature = features[f];
    const bool is_text_category = feature.kind == FeatureKind::kCategory &&
                                  feature.separator_size == 0 && feature.cells.splits.present();
    if (feature.num_fitted > 0 && std::isnan(feature.fitted[0])) {
      report(0, f, CellFault::kUnfitted);
    } else if (is_text_category || feature.kind == FeatureKind::kScale) {
      write_common_keys(f, own);
    } else {
      for (int i = 0; i < own.count; ++i) {
        write_any_keys(own[i], f);
      }
    }
  }

  // Writes the ids of one cross in one row. The last member varies fastest, as in TensorFlow.
  TSG_OUT_OF_LINE void write_cross(int64_t row, int64_t f) const {
    const Feature& cross = features[f];
    const int64_t first = begin(row, f);
    const auto count = static_cast<uint32_t>(end(row, f) - first);
    for (uint32_t i = 0; i < count; ++i) {
      uint64_t hash = cross.key;
      uint32_t rest = i;
      uint32_t repeats = count;
      for (int m = 0; m < cross.num_members; ++m) {
        int64_t at = begin(row, cross.members[m]);
        if (repeats > 1) {
          repeats /= static_cast<uint32_t>(end(row, cross.members[m]) - at);
          at += rest / repeats;
          rest %= repeats;
        }
        hash = extend_hash(hash, ids[at]);
        if (weights != nullptr) {
          weights[first + i] *= weights[at];
        }
      }
      ids[first + i] = bins(hash);
    }
  }

  TSG_HOST_DEVICE void hash_keys(int64_t f, Stride own) const {
    const uint64_t key = features[f].key;
    const bool is_bias = features[f].kind == FeatureKind::kBias;
    for (const int64_t row : own) {
      for (int64_t at = begin(row, f), stop = end(row, f); at < stop; ++at) {
        ids[at] = is_bias ? bias : bins(extend_hash(key, ids[at]));
      }
    }
  }

  TSG_HOST_DEVICE void operator()(int64_t first_row, int64_t end_row, Team team) const {
    const Stride own = team.share(first_row, end_row);
    const int64_t first = first_row + team.lane;
    const auto count =
        static_cast<int>(divide_up(larger<int64_t>(end_row - first, 0), Team::kSize));
    if (weights != nullptr) {
      for (const int64_t row : own) {
        for (int64_t at = begin(row, 0); at < begin(row + 1, 0); ++at) {
          weights[at] = 1;
        }
      }
    }
    for (int64_t f = 0; f < num_features; ++f) {
      if (features[f].column >= 0) {
        write_keys(f, {first, count});
      }
    }
    for (int64_t f = 0; f < num_features; ++f) {
      if (features[f].kind == FeatureKind::kCross) {
        for (const int64_t row : own) {
          write_cross(row, f);
        }
      }
    }
    for (int64_t f = 0; f < num_features; ++f) {
      if (features[f].is_crossed || features[f].kind == FeatureKind::kBias) {
        hash_keys(f, own);
      }
    }
  }
};

struct IdCounter : Encoding {
  int64_t* counts;

  TSG_HOST_DEVICE void operator()(int64_t first_row, int64_t end_row, Team team) const {
    for (const int64_t row : team.share(first_row, end_row)) {
      count_row(row, counts + place(row, 0));
    }
  }
};

}  // namespace

Encoder::Encoder(const Context& context, const std::vector<Feature>& features, int64_t rows,
                 int64_t num_bins)
    : context_(&context),
      features_(upload(context, features)),
      num_features_(std::ssize(features)),
      rows_(rows),
      num_bins_(num_bins),
      findings_(zeroed<int64_t>(context, kFindingWords)) {}

int64_t Encoder::count(int64_t* splits) const {
  const int64_t bags = rows_ * num_features_;
  const IdCounter counter{{features_.get(), num_features_, rows_, findings_.get()}, splits};
  for_each_run<kEncodedRun>(*context_, rows_, bags * kCellWork, counter);
  zero_bytes(*context_, splits + bags, sizeof(int64_t));
  exclusive_scan(*context_, splits, bags + 1);
  return read_value(*context_, splits + bags);
}

void Encoder::write(const int64_t* splits, int64_t* ids, float* weights) const {
  const IdWriter writer{{features_.get(), num_features_, rows_, findings_.get()},
                        Modulus(num_bins_ == 0 ? INT64_MAX : num_bins_),
                        static_cast<uint64_t>(num_bins_ - 1),
                        splits,
                        reinterpret_cast<uint64_t*>(ids),
                        weights};
  for_each_run<kEncodedRun>(*context_, rows_, rows_ * num_features_ * kCellWork, writer);
}

Encoder::Verdict Encoder::verdict() const {
  int64_t words[kFindingWords] = {};
  copy_to_host(*context_, words, findings_.get(), sizeof(words));
  const int64_t place = rows_ * num_features_ - words[kFirstFault] / kFaultKinds;
  return {static_cast<CellFault>(words[kFirstFault] % kFaultKinds), place / num_features_,
          place % num_features_, words[kHasLists] != 0};
}

}  // namespace tsg
