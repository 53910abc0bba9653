// Runs a scripted model with LibTorch and torch_sparsegrad's library, and no Python.
//
//   serve model.pt "3,17,5;8,1,5"
//
// Each argument after the model is a tensor of ids. One with a semicolon is a matrix, with an
// example in each row. It prints one line for each row of the result.
#include <torch/script.h>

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

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: serve MODEL IDS...\n";
    return 2;
  }
  try {
    const c10::InferenceMode no_gradients;
    torch::jit::Module model = torch::jit::load(argv[1]);
    std::vector<torch::jit::IValue> inputs;
    for (int i = 2; i < argc; ++i) {
      inputs.emplace_back(parse_ids(argv[i]));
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
