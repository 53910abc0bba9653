// The arguments that describe a table for serving: its rows, their format, and its bitmap.
#pragma once

#include "core/bags.h"
#include "index/compact_index.h"
#include "ops/call.h"

namespace tsg {

// A special value of num_embeddings. It says that the table has no bitmap, and as many ids as rows.
inline constexpr int64_t kAsManyAsRows = -1;

// The names of the row formats, where "" means plain floats. Packages store positions in this list,
// so its order is frozen.
inline constexpr const char* kRowFormats[] = {"", "int8", "int4", "float16", "bfloat16"};

// Parses any name in kRowFormats but the empty one.
DType parse_format(Name name, const std::string& text);

// Converts rows of any floating type to bytes in `format`, and throws for a value that the format
// cannot hold. If `ids` is present, the error names the row by its id.
Tensor quantized(Call& call, const Tensor& rows, Indices ids, DType format);

struct StoredArguments {
  const Tensor& rows;
  const Tensor& coarse;
  const Tensor& fine;  // empty if the table has no bitmap: each id then has its own row
  int64_t num_embeddings;
  const Tensor& like;         // has the result's width and type
  const std::string& format;  // empty if `rows` holds plain floats of the type of `like`
};

struct StoredTable {
  StoredTable(Call& call, Name name, const StoredArguments& arguments);

  // The ids must have been checked, unless the table has a bitmap. See pool_compact for `missed`.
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
