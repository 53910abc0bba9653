// The hot loops of pooling, compiled for each width and kind of entry.
#pragma once

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/prefetch.h"
#include "cpu/registers.h"
#include "cpu/sum_bags.h"

namespace tsg {

inline constexpr int64_t kSourceLinesAhead = 128;

// A run of consecutive bags whose bounds and scales are worked out in advance, so that the hot loop
// need not tell the kinds of Bags apart.
template <class S>
struct Run {
  int64_t count;
  const int64_t* bounds;  // count + 1 offsets, or only the first if `even`
  const S* scales;        // one for each bag, or one for all if `even`
  S* out;
  int64_t out_stride;
  NextRows next;
  bool even = false;  // whether the bags have the same size and scale
};

// The kinds of entries that the hot loop is compiled for.
template <class Ids, bool kHasWeights>
struct PlainEntries {
  static constexpr bool kWeighted = kHasWeights;
  Ids ids;

  int64_t id(int64_t position) const { return ids[position]; }
  bool skips(int64_t /*id*/) const { return false; }

  template <class S>
  S weight(const Bags& bags, int64_t position) const {
    return kWeighted ? static_cast<const S*>(bags.weights)[position] : S{1};
  }
};

// Stands in for ids where entry j reads row j, as when a ragged tensor's own values are reduced.
struct Positions {
  int64_t operator[](int64_t position) const { return position; }
};

struct AnyEntries {
  static constexpr bool kWeighted = true;
  Indices ids;
  int64_t padding_id;

  int64_t id(int64_t position) const { return ids.or_position(position); }
  bool skips(int64_t id) const { return id == padding_id || id < 0; }

  template <class S>
  S weight(const Bags& bags, int64_t position) const {
    return bags.weight<S>(position);
  }
};

// Sums kHalf columns from the block's start and kHalf up to its end. Where the halves overlap they
// hold the same sums, so one loop serves every width from kHalf to 2 * kHalf, with no remainder.
// kHalf == 0 stands for a single column.
template <class T, int kHalf, class Entries>
void sum_run(const Pooling& pooling, const Block& block, Entries entries, const Run<Sum<T>>& run) {
  using S = Sum<T>;
  vectorized([&pooling, block, entries, run]<int kVectorBytes>() {
    constexpr int kCount = larger(kHalf, 1);
    const Bags bags = pooling.bags;
    const int64_t row_stride = pooling.source.row_stride;
    const T* first_cell = &pooling.source.at<T>(0, block.first_column);
    const int64_t second_half = block.columns - kCount;
    const int64_t row_bytes = block.columns * int64_t{sizeof(T)};
    const int64_t distance = prefetch_distance(row_bytes, kSourceLinesAhead);
    const int64_t last_to_prefetch = bags.num_ids - distance;

    S* sums = run.out;
    int64_t j = run.bounds[0];
    for (int64_t i = 0; i < run.count; ++i, sums += run.out_stride) {
      run.next.fetch(i);
      Registers<T, kCount, kVectorBytes> left;
      Registers<T, kCount, kVectorBytes> right;
      for (const int64_t end = run.even ? j + bags.bag_size : run.bounds[i + 1]; j < end; ++j) {
        if (j < last_to_prefetch) [[likely]] {
          prefetch_row<sizeof(T) * 2 * kHalf>(first_cell + entries.id(j + distance) * row_stride,
                                              row_bytes);
        }
        const int64_t id = entries.id(j);
        if (entries.skips(id)) [[unlikely]] {
          continue;
        }
        const T* row = first_cell + id * row_stride;
        const S gain = entries.template weight<S>(bags, j);
        left.template add<Entries::kWeighted>(row, gain);
        if constexpr (kHalf > 0) {
          right.template add<Entries::kWeighted>(row + second_half, gain);
        }
      }
      const S scale = run.scales[run.even ? 0 : i];
      left.store(sums, scale);
      if constexpr (kHalf > 0) {
        right.store(sums + second_half, scale);
      }
    }
  });
}

inline constexpr int64_t kMaxShortEntries = 4096;

// Sums one column over short bags, such as a gradient's groups. A loop over each bag would
// mispredict its length, so this keeps a running sum over all the entries, which a mask resets
// where a bag begins.
template <class T, class Entries>
void sum_short_bags(const Pooling& pooling, const Block& block, Entries entries,
                    const Run<float>& run) {
  vectorized([&pooling, block, entries, run]<int>() {
    const Bags bags = pooling.bags;
    const Matrix source = pooling.source;
    const int64_t first = run.bounds[0];
    const int64_t count = run.bounds[run.count] - first;
    float running[kMaxShortEntries + 1];
    uint32_t keep[kMaxShortEntries + 1];
    std::fill_n(keep, count, ~0U);
    for (int64_t i = 0; i < run.count; ++i) {
      keep[run.bounds[i] - first] = 0;
    }
    running[0] = 0;
    // One lane of a vector, so that the mask is applied without leaving the vector registers.
    using Lane = VectorOf<float, 4>::Type;
    using Mask = VectorOf<uint32_t, 4>::Type;
    const auto advance = [&](Lane& sum, int64_t j) {
      const auto value = float(source.at<T>(entries.id(first + j), block.first_column));
      sum = bits_as<Lane>(bits_as<Mask>(sum) & Mask{keep[j]}) +
            Lane{value * entries.template weight<float>(bags, first + j)};
      running[j + 1] = sum[0];
    };
    // Each addition waits for the previous one, so a few stretches of whole bags are interleaved.
    constexpr int kStretches = 3;
    int64_t starts[kStretches + 1] = {};
    int64_t shortest = count;
    for (int k = 1; k <= kStretches; ++k) {
      starts[k] =
          *std::lower_bound(run.bounds, run.bounds + run.count, first + count * k / kStretches) -
          first;
      shortest = smaller(shortest, starts[k] - starts[k - 1]);
    }
    Lane sums[kStretches] = {};
    for (int64_t j = 0; j < shortest; ++j) {
#pragma GCC unroll kStretches
      for (int k = 0; k < kStretches; ++k) {
        advance(sums[k], starts[k] + j);
      }
    }
#pragma GCC unroll kStretches
    for (int k = 0; k < kStretches; ++k) {
      for (int64_t j = starts[k] + shortest; j < starts[k + 1]; ++j) {
        advance(sums[k], j);
      }
    }
    for (int64_t i = 0; i < run.count; ++i) {
      const int64_t end = run.bounds[i + 1];
      const int64_t last = (end - first) & -int64_t{end > run.bounds[i]};  // 0 for an empty bag
      run.out[i * run.out_stride] = running[last] * run.scales[i];
    }
  });
}

template <class T, int kHalf, class Entries>
void sum_plain_run(const Pooling& pooling, const Block& block, Entries entries,
                   const Run<float>& run) {
  if constexpr (kHalf == 0) {
    if (!run.even &&
        run.bounds[run.count] - run.bounds[0] <= smaller(kMaxShortEntries, 16 * run.count)) {
      return sum_short_bags<T>(pooling, block, entries, run);
    }
  }
  sum_run<T, kHalf>(pooling, block, entries, run);
}

void sum_quantized_run(const Pooling& pooling, const Block& block, const Run<float>& run);

template <class T, int kHalf = kMaxColumns / 2>
void sum_run_of_any_width(const Pooling& pooling, const Block& block, const Run<Sum<T>>& run) {
  if constexpr (kHalf > 0) {
    if (block.columns <= kHalf) {
      return sum_run_of_any_width<T, kHalf / 2>(pooling, block, run);
    }
  }
  const Bags& bags = pooling.bags;
  // Each specialised loop costs build time, so rare kinds of input share the slower general loop.
  if constexpr (!std::is_same_v<T, double>) {
    if (kHalf == 0 && !bags.ids.present() && bags.weights == nullptr) {
      return sum_plain_run<T, 0>(pooling, block, PlainEntries<Positions, false>{}, run);
    }
    if (bags.ids.present() && bags.padding_id == kNoPadding) {
      return bags.ids.typed([&]<class Id>(const Id* ids) {
        if (bags.weights == nullptr) {
          sum_plain_run<T, kHalf>(pooling, block, PlainEntries<const Id*, false>{ids}, run);
        } else {
          sum_plain_run<T, kHalf>(pooling, block, PlainEntries<const Id*, true>{ids}, run);
        }
      });
    }
  }
  sum_run<T, kHalf>(pooling, block, AnyEntries{bags.ids, bags.padding_id}, run);
}

}  // namespace tsg
