// Runs a scripted model with LibTorch and torch_sparsegrad's library, and no Python.
//
//   serve model.pt --text "31,Oslo" "7,Bern"
//   serve table.pt "3,17,5;8,1,5"
//
// After --text, each argument is a row of the log that the command's model was trained on:
// all its cells, or only those that the model reads. Otherwise each is a tensor of ids, with
// semicolons between a matrix's rows. It prints one line for each row of the result.
#include <torch/script.h>

#include <algorithm>
#include <iostream>
#include <sstream>

namespace {

torch::Tensor parse_ids(const std::string& text) {
  std::vector<torch::Tensor> rows;
  std::istringstream all(text);
  for (std::string line; std::getline(all, line, ';');) {
    std::vector<int64_t> ids;
    std::istringstream cells(line);
    for (std::string cell; std::getline(cells, cell, ',');) {
      std::istringstream number(cell);
      TORCH_CHECK(number >> ids.emplace_back() && (number >> std::ws).eof(), "'", cell,
                  "' is not an id");
    }
    rows.push_back(torch::tensor(ids, torch::kInt64));
  }
  TORCH_CHECK(!rows.empty(), "an argument has no ids");
  return text.find(';') == std::string::npos ? rows[0] : torch::stack(rows);
}

std::vector<std::string> split_cells(const std::string& row, char separator) {
  TORCH_CHECK(row.find('"') == std::string::npos, "'", row,
              "' has quotes, which are not read here");
  std::vector<std::string> cells;
  std::istringstream all(row + separator);
  for (std::string cell; std::getline(all, cell, separator);) {
    cells.push_back(cell);
  }
  return cells;
}

// The bytes of the cells that the model reads, and their splits.
std::vector<torch::jit::IValue> parse_text(const torch::jit::Module& model,
                                           const std::vector<std::string>& rows) {
  TORCH_CHECK(model.hasattr("header"), "this model takes ids, and not --text");
  const auto columns = model.attr("columns").to<std::vector<std::string>>();
  const auto header = model.attr("header").to<std::vector<std::string>>();
  std::vector<uint8_t> text;
  std::vector<int64_t> splits{0};
  for (const std::string& row : rows) {
    const auto cells = split_cells(row, model.attr("separator").toStringRef().at(0));
    TORCH_CHECK(cells.size() == header.size() || cells.size() == columns.size(), "'", row, "' has ",
                cells.size(), " cells, but must have ", header.size(), " or ", columns.size());
    const auto& names = cells.size() == header.size() ? header : columns;
    for (const std::string& column : columns) {
      const std::string& cell = cells.at(std::ranges::find(names, column) - names.begin());
      text.insert(text.end(), cell.begin(), cell.end());
      splits.push_back(std::ssize(text));
    }
  }
  return {torch::tensor(text, torch::kUInt8), torch::tensor(splits, torch::kInt64)};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: serve MODEL --text ROW...\n       serve MODEL IDS...\n";
    return 2;
  }
  try {
    const c10::InferenceMode no_gradients;
    torch::jit::Module model = torch::jit::load(argv[1]);
    std::vector<torch::jit::IValue> inputs;
    if (std::string(argv[2]) == "--text") {
      inputs = parse_text(model, {argv + 3, argv + argc});
    } else {
      std::transform(argv + 2, argv + argc, std::back_inserter(inputs), parse_ids);
    }
    std::cout.precision(7);
    for (const torch::Tensor& row : model.forward(inputs).toTensor().unbind()) {
      const char* separator = "";
      for (const torch::Tensor& value : row.reshape(-1).unbind()) {
        std::cout << std::exchange(separator, " ") << value.item<double>();
      }
      std::cout << '\n';
    }
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
    return 1;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
