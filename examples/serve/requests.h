// Turns the command line into a model's input.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <sstream>

using Texts = std::vector<std::string>;

inline Texts split(const std::string& text, char separator) {
  Texts parts;
  std::istringstream all(text + separator);
  for (std::string part; std::getline(all, part, separator);) {
    parts.push_back(part);
  }
  return parts;
}

// Parses a tensor of ids. Commas separate ids, and semicolons separate the rows of a matrix.
inline at::Tensor parse_ids(const std::string& text) {
  std::vector<at::Tensor> rows;
  for (const std::string& line : split(text.substr(0, text.find_last_not_of(';') + 1), ';')) {
    std::vector<int64_t> ids;
    for (const std::string& cell : split(line, ',')) {
      std::istringstream number(cell);
      TORCH_CHECK(number >> ids.emplace_back() && (number >> std::ws).eof(), "'", cell,
                  "' is not an id");
    }
    rows.push_back(at::tensor(ids, at::kLong));
  }
  return text.find(';') == std::string::npos ? rows[0] : at::stack(rows);
}

// Returns the cells of `columns` from each line. A line has either exactly those columns, or all
// the columns of `header`.
inline std::vector<Texts> parse_rows(const Texts& lines, const Texts& columns, const Texts& header,
                                     const std::string& separator) {
  TORCH_CHECK(!columns.empty(), "this model takes ids, and not --text");
  std::vector<Texts> rows;
  for (const std::string& line : lines) {
    TORCH_CHECK(line.find('"') == std::string::npos, "'", line,
                "' has quotes, which are not read here; pass the cells without them");
    const Texts cells = split(line, separator.empty() ? ',' : separator[0]);
    TORCH_CHECK(cells.size() == header.size() || cells.size() == columns.size(), "'", line,
                "' has ", cells.size(), " cells, but must have ",
                header.empty() ? "" : c10::str(header.size(), " or "), columns.size());
    const Texts& names = cells.size() == header.size() ? header : columns;
    Texts& row = rows.emplace_back();
    for (const std::string& column : columns) {
      row.push_back(cells.at(std::ranges::find(names, column) - names.begin()));
    }
  }
  return rows;
}
