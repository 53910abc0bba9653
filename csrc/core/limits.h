// The limits on sizes. docs/limits.md lists them for users.
#pragma once

#include <cstdint>

namespace tsg {

// Positions within a call are stored in 32 bits, which halves the traffic of grouping.
inline constexpr int64_t kMaxIds = INT32_MAX;

// Grouping packs an id, without the bits that select its bucket, into one 64-bit word together with
// a position.
inline constexpr int64_t kMaxRows = int64_t{1} << 48;

inline constexpr int64_t kMaxRaggedRank = 64;

// Variant encoding makes a tensor for each part, at some hundreds of bytes each.
inline constexpr int64_t kMaxParts = 1 << 24;

// The encoder's limits on the bytes of one cell, and on the ids of one cross in one row.
inline constexpr int64_t kMaxCellBytes = 1 << 22;
inline constexpr int64_t kMaxCrossIds = 1 << 20;

// Limits the number of ranks, and for SparseCore the replicas times the cores.
inline constexpr int64_t kMaxShards = 1 << 16;

// Limits the cores times the minibatches times the shards, in one replica's CSR input.
inline constexpr int64_t kMaxPartitions = 1 << 24;

}  // namespace tsg
