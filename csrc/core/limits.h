// The stated limits. docs/limits.md lists them for users.
#pragma once

#include <cstdint>

namespace tsg {

// Positions within a call are stored in 32 bits, which halves the traffic of grouping.
inline constexpr int64_t kMaxIds = INT32_MAX;

// An id, less its bucket's bits, shares a 64-bit word with a position.
inline constexpr int64_t kMaxRows = int64_t{1} << 48;

inline constexpr int64_t kMaxRaggedRank = 64;

// Variant encoding makes a tensor for each part, at some hundreds of bytes each.
inline constexpr int64_t kMaxParts = 1 << 24;

// The encoder's: the bytes of one cell, and the ids of one cross in one row.
inline constexpr int64_t kMaxCellBytes = 1 << 22;
inline constexpr int64_t kMaxCrossIds = 1 << 20;

// Replicas times cores, or ranks.
inline constexpr int64_t kMaxShards = 1 << 16;

// Cores times minibatches times shards, in one replica's CSR input.
inline constexpr int64_t kMaxPartitions = 1 << 24;

}  // namespace tsg
