// The arguments that describe a table for serving: its rows, their format, and its bitmap.
#pragma once

#include "core/bags.h"
#include "index/compact_index.h"
#include "ops/call.h"

namespace tsg {

// In place of num_embeddings: the table has no bitmap, and as many ids as rows.
inline constexpr int64_t kAsManyAsRows = -1;

// The first is for rows of floats. Packages hold positions in this list.
inline constexpr const char* kRowFormats[] = {"", "int8", "int4", "float16", "bfloat16"};

// Any but the first.
DType parse_format(Name name, const std::string& text);

// Rows of any floating type, as bytes in that format. `ids`, if present, names a row in an error.
Tensor quantized(Call& call, const Tensor& rows, Indices ids, DType format);

struct StoredArguments {
  const Tensor& rows;
  const Tensor& coarse;
  const Tensor& fine;  // if it is empty, each id has its own row
  int64_t num_embeddings;
  const Tensor& like;         // has the result's width and type
  const std::string& format;  // empty if `rows` has floats, as `like` does
};

struct StoredTable {
  StoredTable(Call& call, Name name, const StoredArguments& arguments);

  // `bags` has checked ids, unless there is a bitmap. See pool_compact for `missed`.
  void pool(const Context& context, const Bags& bags, const Matrix& out, int64_t* missed,
            Indices targets = {}) const;

  [[noreturn]] void fail_damaged() const;

  Matrix rows;
  int64_t num_ids;
  std::optional<CompactIndex> index;
  ScalarType pooled_type;  // what `pool` writes, which may have to be converted to `result_type`
  ScalarType result_type;
};

}  // namespace tsg
