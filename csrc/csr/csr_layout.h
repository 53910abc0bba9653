// The sizes in SparseCore's CSR layout, which docs/sparsecore.md describes.
#pragma once

#include "core/error.h"
#include "core/limits.h"
#include "core/numbers.h"

namespace tsg {

inline constexpr int64_t kCsrAlignment = 8;
inline constexpr int64_t kCsrBuckets = 64;  // ids fall into buckets; a minibatch is a range of them

constexpr int64_t align_csr(int64_t position) {
  return divide_up(position, kCsrAlignment) * kCsrAlignment;
}

// A partition holds the entries of one core and minibatch that go to one shard.
struct Topology {
  int64_t replicas;
  int64_t cores;
  int64_t minibatches;

  Topology(int64_t num_replicas, int64_t num_cores, int64_t num_minibatches)
      : replicas(num_replicas), cores(num_cores), minibatches(num_minibatches) {
    require_within("num_replicas", replicas, kMaxShards);
    require_within("num_sparsecores_per_device", cores, kMaxShards / replicas);
    require_within("num_minibatches_per_physical_sparse_core", minibatches,
                   kMaxPartitions / (cores * shards()));
  }

  TSG_HOST_DEVICE int64_t shards() const { return replicas * cores; }
  int64_t blocks() const { return cores * minibatches; }
  int64_t block_size() const { return align_csr(shards()); }

  // How many of `count` rows or samples each core has.
  int64_t per_core(const char* what, int64_t count) const {
    require(count % cores == 0, what, " is ", count,
            ", but must be a multiple of num_sparsecores_per_device, ", cores);
    return count / cores;
  }

 private:
  static void require_within(const char* name, int64_t value, int64_t limit) {
    require(value >= 1 && value <= limit, name, " is ", value, ", but must be in [1, ", limit,
            "] with these numbers of replicas and cores");
  }
};

}  // namespace tsg
