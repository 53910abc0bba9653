#include "csr/csr_decode.h"
#include "cuda/sum_bags.h"
#include "lookup/products.h"

namespace tsg {
namespace {

// Chunks are short, so that a hot id is spread over many threads. A chunk also has at least as many
// ids as a row has columns, which bounds the partial sums to one value for each id.
constexpr int64_t kMinChunkSize = 64;

// Sums each bag's chunks after its first into the partial sums. For a bag with more than
// kMaxSerialChunks of them, `to_fold` gets their number at the window where they start, for
// FoldChunks. All other windows get 0.
template <class T, int kPack>
void sum_later_chunks(const Context& context, const Pooling& pooling, int64_t windows,
                      int32_t* to_fold) {
  const BagSummer<T, kPack> summer(pooling);
  for_each_cell(
      context, windows, pooling.source.width / kPack, [=] __device__(int64_t window, Stride packs) {
        const Bags& bags = summer.bags;
        const Chunk chunk = later_chunk_in(bags, window, summer.chunk_size);
        int64_t fold = 0;
        if (!chunk.empty()) {
          for (const int64_t pack : packs) {
            summer.partial(window, pack) = summer.sum_entries(chunk.begin, chunk.end, pack);
          }
          const int64_t begin = bags.begin(chunk.bag);
          const int64_t later = count_later_chunks(bags.end(chunk.bag) - begin, summer.chunk_size);
          fold = later > kMaxSerialChunks && chunk.begin == begin + summer.chunk_size ? later : 0;
        }
        if (packs.first == 0) {
          to_fold[window] = static_cast<int32_t>(fold);
        }
      });
}

// One value for each thread of the block, in shared memory.
template <class S>
__device__ S* block_scratch() {
#ifdef __CUDACC__
  __shared__ S values[kBlockThreads];
  return values;
#else
  return cuda_on_host::shared_array<S>(kBlockThreads);
#endif
}

// Adds up the partial sums of very long bags. A block takes up to 32 columns of one bag. Its
// threads divide the bag's partial sums among them, and leave the total in the first partial sum.
template <class S>
struct FoldChunks {
  S* partial_sums;
  const int32_t* to_fold;
  int64_t windows;
  int64_t width;
  int lanes;

  __host__ __device__ int64_t strips() const { return divide_up(width, lanes); }

  __device__ void operator()(int64_t thread, int64_t threads) const {
    S* shared = block_scratch<S>();
    const int rank = static_cast<int>(thread % kBlockThreads);
    for (int64_t item = thread / kBlockThreads; item < windows * strips();
         item += threads / kBlockThreads) {
      const int64_t window = item / strips();
      const int64_t count = to_fold[window];
      if (count == 0) {  // the same for the whole block, so all of it reaches the barriers
        continue;
      }
      const int64_t column = item % strips() * lanes + rank % lanes;
      S sum = 0;
      for (int64_t i = rank / lanes; column < width && i < count; i += kBlockThreads / lanes) {
        sum += partial_sums[(window + i) * width + column];
      }
      shared[rank] = sum;
      __syncthreads();  // every sum is written
      if (rank < lanes && column < width) {
        for (int other = rank + lanes; other < kBlockThreads; other += lanes) {
          sum += shared[other];
        }
        partial_sums[window * width + column] = sum;
      }
      __syncthreads();  // every sum is read
    }
  }
};

template <class Out, int kPack>
struct WriteSink {
  Matrix out;

  template <class S>
  __device__ void operator()(int64_t row, int64_t pack, const Pack<S, kPack>& sums) const {
    Pack<Out, kPack> rounded;
    for (int c = 0; c < kPack; ++c) {
      rounded.values[c] = Out(sums.values[c]);
    }
    pack_at<Out, kPack>(out, row, pack) = rounded;
  }
};

}  // namespace

void prepare_pooling(const Context& context, Pooling& pooling) {
  const int64_t width = pooling.source.width;
  pooling.chunk_size = larger(kMinChunkSize, width);
  if (!pooling.may_have_long_bags()) {
    return;
  }
  const int64_t windows = divide_up(pooling.bags.num_ids, pooling.chunk_size);
  pooling.partial_sums = context.allocate(windows, width * sum_bytes(pooling.source.dtype));
  const auto to_fold = context.scratch<int32_t>(windows);
  with_source_type(pooling.source.dtype, [&]<class T>() {
    with_pack({pooling.source}, [&]<int kPack>() {
      sum_later_chunks<T, kPack>(context, pooling, windows, to_fold.get());
    });
    const FoldChunks<Sum<T>> fold{static_cast<Sum<T>*>(pooling.partial_sums.get()), to_fold.get(),
                                  windows, width, 1 << lane_bits_for(width)};
    launch(context, windows > kMaxSerialChunks ? windows * fold.strips() * kBlockThreads : 0, fold);
  });
}

void write_rows(const Context& context, const Pooling& pooling, const Matrix& out) {
  with_source_type(pooling.source.dtype, [&]<class T>() {
    with_pack({pooling.source, out}, [&]<int kPack>() {
      if constexpr (!kIsQuantized<T>) {
        if (out.dtype == pooling.source.dtype) {
          return pool_into<T, kPack>(context, pooling, WriteSink<T, kPack>{out});
        }
      }
      pool_into<T, kPack>(context, pooling, WriteSink<Sum<T>, kPack>{out});
    });
  });
}

// The entries are sorted by bag first. Adding them to the output directly would take atomics, and
// give different bits in each run.
void pool_unordered(const Context& context, const Matrix& source, const Bags& bags,
                    const Matrix& out) {
  const auto ids = context.scratch<int64_t>(bags.num_ids);
  const auto offsets = context.scratch<int32_t>(bags.num_bags + 1);
  const auto gains = context.allocate(bags.num_ids, sum_bytes(source.dtype));
  Bags ordered = bags;
  ordered.bag_of_entry = {};
  ordered.ids = Indices(ids.get(), bags.num_ids);
  ordered.offsets = Indices(offsets.get(), bags.num_bags + 1);
  ordered.weights = gains.get();
  order_by_sample(context, bags, source.dtype, ordered.ids, ordered.offsets, gains.get());
  Lookup(context, source, ordered).write(out);
}

}  // namespace tsg
