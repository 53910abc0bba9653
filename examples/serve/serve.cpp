// Serves a model with LibTorch and torch_sparsegrad's library, and no Python.
//
//   serve model.tsg --text "31,Oslo" "7,Bern"
//   serve model.tsg --changes runs/daily --text "31,Oslo"
//   serve table.pt "3,17,5;8,1,5"
//
// The model is a package that tsg.serving.save wrote, or TorchScript if its name ends in .pt. After
// --text, each argument is a row of the log. A row has the cells that the model reads, or may have
// all the log's cells if `torch-sparsegrad train` made the model. Without --text, each argument is
// a tensor of ids. The program prints one line for each row of the result.
//
// With --changes, several threads go on scoring while the server applies that folder's changes. The
// result is printed again after each change.
#include <torch/script.h>
#include <torch_sparsegrad/server.h>

#include <atomic>
#include <cstring>
#include <iostream>
#include <set>

#include "requests.h"

namespace {

using Path = std::filesystem::path;
using Score = std::function<at::Tensor()>;

constexpr int kReaders = 3;

std::string as_lines(const at::Tensor& result) {
  std::ostringstream out;
  out.precision(7);
  for (const at::Tensor& row : result.unbind()) {
    const char* separator = "";
    for (const at::Tensor& value : row.reshape(-1).unbind()) {
      out << std::exchange(separator, " ") << value.item<double>();
    }
    out << '\n';
  }
  return out.str();
}

std::string describe(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

// Lists the folder's safetensors files, and the changes.safetensors in each of its subfolders. They
// are in natural order, so day2 comes before day10.
std::vector<Path> list_changes(const Path& folder) {
  std::vector<Path> files;
  for (const Path& entry : std::filesystem::directory_iterator(folder)) {
    const Path file = is_directory(entry) ? entry / "changes.safetensors" : entry;
    if (file.extension() == ".safetensors" && exists(file)) {
      files.push_back(file);
    }
  }
  std::ranges::sort(
      files, [](const Path& a, const Path& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return files;
}

// Returns whether every change was applied, and no reader saw a partly applied change.
bool serve_during_changes(torch_sparsegrad::Server& server, const Score& score,
                          const Path& folder) {
  const std::vector<Path> files = list_changes(folder);
  std::set<std::string> versions{as_lines(score())};
  std::vector<std::set<std::string>> seen(kReaders);
  std::atomic<int64_t> requests = 0;
  std::vector<std::jthread> readers;
  for (std::set<std::string>& own : seen) {
    readers.emplace_back([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++requests) {
        own.insert(as_lines(score()));
      }
    });
  }
  bool took_all = true;
  for (const Path& file : files) {
    for (const int64_t before = requests; requests < before + kReaders;) {
      std::this_thread::yield();  // so that the readers are busy
    }
    try {
      server.apply(file);
      std::cout << "after " << file.string() << '\n' << *versions.insert(as_lines(score())).first;
    } catch (const std::exception& error) {  // the server has kept what it had, and goes on
      std::cerr << "refused " << describe(error) << '\n';
      took_all = false;
    }
  }
  readers.clear();
  const bool were_whole = std::ranges::all_of(
      seen, [&](const auto& own) { return std::ranges::includes(versions, own); });
  std::cerr << requests << " requests ran meanwhile, and " << (were_whole ? "all" : "not all")
            << " saw a whole version\n";
  return took_all && were_whole;
}

bool serve_package(const Path& path, const Path& changes, const Texts& words, bool is_text) {
  torch_sparsegrad::Server server(path, kReaders + 1);
  Score score;
  if (is_text) {
    const auto rows = parse_rows(words, server.columns(), server.header(), server.separator());
    score = [&server, rows] { return server.score_rows(rows)[0]; };
  } else {
    std::vector<at::Tensor> inputs;
    std::ranges::transform(words, std::back_inserter(inputs), parse_ids);
    score = [&server, inputs] { return server.score(inputs)[0]; };
  }
  std::cout << as_lines(score());
  return changes.empty() || serve_during_changes(server, score, changes);
}

void serve_script(const Path& path, const Texts& words, bool is_text) {
  torch::jit::Module model = torch::jit::load(path);
  std::vector<c10::IValue> inputs;
  if (is_text) {
    TORCH_CHECK(model.hasattr("header"), "this model takes ids, and not --text");
    const auto texts = [&](const char* name) { return model.attr(name).to<Texts>(); };
    const std::vector<at::Tensor> packed = torch_sparsegrad::pack(parse_rows(
        words, texts("columns"), texts("header"), model.attr("separator").toStringRef()));
    inputs.assign(packed.begin(), packed.end());
  } else {
    std::ranges::transform(words, std::back_inserter(inputs), parse_ids);
  }
  const c10::InferenceMode no_gradients;
  std::cout << as_lines(model.forward(inputs).toTensor());
}

}  // namespace

int main(int argc, char** argv) {
  const Texts all(argv, argv + argc);
  const bool has_changes = argc > 3 && all[2] == "--changes";
  const int option = has_changes ? 4 : 2;
  const bool is_text = argc > option && all[option] == "--text";
  if (argc <= option + int{is_text}) {
    std::cerr << "usage: serve MODEL [--changes FOLDER] --text ROW...\n"
                 "       serve MODEL [--changes FOLDER] IDS...\n";
    return 2;
  }
  const Texts words(all.begin() + option + int{is_text}, all.end());
  try {
    if (Path(all[1]).extension() != ".pt") {
      return serve_package(all[1], has_changes ? all[3] : "", words, is_text) ? 0 : 1;
    }
    TORCH_CHECK(!has_changes, "TorchScript takes no changes; save the model with tsg.serving.save");
    serve_script(all[1], words, is_text);
  } catch (const std::exception& error) {
    std::cerr << "error: " << describe(error) << '\n';
    return 1;
  }
  return 0;
}
