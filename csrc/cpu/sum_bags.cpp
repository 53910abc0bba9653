// Cuts a block of bags into runs for the hot loops, and finishes the long bags.
#include "cpu/sum_bags.h"

#include <algorithm>

#include "core/quantized.h"
#include "cpu/isa.h"
#include "cpu/sum_run.h"

namespace tsg {
namespace {

// `out` holds the sum of a long bag's first chunk. Adds the sums of the later chunks, and applies
// the bag's scale.
template <class S>
void finish_long_bag(const Pooling& pooling, const Block& block, int64_t bag, S* out) {
  const Bags& bags = pooling.bags;
  const S* partial_sums = static_cast<const S*>(pooling.partial_sums.get()) + block.first_column;
  const int64_t chunk = pooling.chunk_size;
  for (int64_t begin = bags.begin(bag) + chunk; begin < bags.end(bag); begin += chunk) {
    const S* partial = partial_sums + begin / chunk * pooling.source.width;
    for (int64_t column = 0; column < block.columns; ++column) {
      out[column] += partial[column];
    }
  }
  const S scale = bags.scale<S>(bag);
  for (int64_t column = 0; column < block.columns; ++column) {
    out[column] *= scale;
  }
}

// Fills in each bag's bounds and scale. Returns whether any is longer than a chunk.
template <class S>
bool describe_bags(const Pooling& pooling, const Block& block, int64_t* bounds, S* scales) {
  bool any_long = false;
  vectorized([&pooling, &any_long, block, bounds, scales]<int>() {
    const Bags bags = pooling.bags;
    const int64_t chunk_size = pooling.chunk_size;
    const int64_t first = block.first_bag;
    if (bags.offsets.present()) {
      bags.offsets.typed(
          [&](const auto* offsets) { std::copy_n(offsets + first, block.bags, bounds); });
    } else {
      for (int64_t i = 0; i < block.bags; ++i) {
        bounds[i] = (first + i) * bags.bag_size;
      }
    }
    bounds[block.bags] = bags.begin(first + block.bags);
    int64_t longest = 0;
    for (int64_t i = 0; i < block.bags; ++i) {
      longest |= bounds[i + 1] - bounds[i] > chunk_size ? 1 : 0;
    }
    any_long = longest != 0;
    if (bags.mode == Mode::kSum) {
      std::fill_n(scales, block.bags, 1);
    } else if (bags.scales != nullptr) {
      std::copy_n(static_cast<const S*>(bags.scales) + first, block.bags, scales);
    } else {
      for (int64_t i = 0; i < block.bags; ++i) {
        scales[i] = static_cast<S>(bounds[i + 1] - bounds[i]);
      }
#pragma omp simd
      for (int64_t i = 0; i < block.bags; ++i) {
        scales[i] = mode_scale(bags.mode, scales[i]);
      }
    }
  });
  return any_long;
}

template <class T>
void sum_any_run(const Pooling& pooling, const Block& block, const Run<Sum<T>>& run) {
  if constexpr (kIsQuantized<T>) {
    sum_quantized_run(pooling, block, run);
  } else {
    sum_run_of_any_width<T>(pooling, block, run);
  }
}

template <class T>
void sum_block(const Pooling& pooling, const Block& block, Sum<T>* out, int64_t out_stride,
               NextRows next) {
  using S = Sum<T>;
  const Bags& bags = pooling.bags;
  if (!bags.offsets.present() && bags.scales == nullptr && !pooling.may_have_long_bags()) {
    const int64_t begin = bags.begin(block.first_bag);
    const S scale = bags.scale<S>(block.first_bag);
    return sum_any_run<T>(pooling, block,
                          {block.bags, &begin, &scale, out, out_stride, next, /*even=*/true});
  }
  int64_t bounds[kMaxBlockBags + 1];
  S scales[kMaxBlockBags];
  const bool any_long = describe_bags(pooling, block, bounds, scales);
  for (int64_t first = 0; first < block.bags;) {
    // A run ends with the first chunk of a long bag.
    int64_t last = any_long ? first : block.bags - 1;
    while (last + 1 < block.bags && bounds[last + 1] - bounds[last] <= pooling.chunk_size) {
      ++last;
    }
    const int64_t end = bounds[last + 1];
    const bool is_long = end - bounds[last] > pooling.chunk_size;
    if (is_long) {
      bounds[last + 1] = bounds[last] + pooling.chunk_size;
      scales[last] = 1;
    }
    sum_any_run<T>(pooling, block,
                   {last + 1 - first, bounds + first, scales + first, out + first * out_stride,
                    out_stride, next.from(first)});
    if (is_long) {
      finish_long_bag(pooling, block, block.first_bag + last, out + last * out_stride);
    }
    first = last + 1;
    bounds[first] = end;
  }
}

}  // namespace

void sum_bags(const Pooling& pooling, const Block& block, void* out, int64_t out_stride,
              NextRows next) {
  with_source_type(pooling.source.dtype, [&]<class T>() {
    auto* sums = static_cast<Sum<T>*>(out);
    if (pooling.source.rows == 0) {  // so every bag is empty, and there is no memory to point into
      for (int64_t i = 0; i < block.bags; ++i) {
        std::fill_n(sums + i * out_stride, block.columns, 0);
      }
    } else if (pooling.source.column_stride == 1) {
      sum_block<T>(pooling, block, sums, out_stride, next);
    } else {
      for (int64_t i = 0; i < block.columns; ++i) {
        const Block column{block.first_bag, block.bags, block.first_column + i, 1};
        sum_block<T>(pooling, column, sums + i, out_stride, {});
      }
    }
  });
}

}  // namespace tsg
