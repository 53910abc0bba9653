// Serves a package that tsg.serving.save wrote, and applies changes to it, with no Python.
//
// This class is in a header because LibTorch's loader has no stable ABI, so it must be compiled
// against your LibTorch. The rest is in torch_sparsegrad's library, which the CMake target
// torch_sparsegrad::server links.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <thread>

namespace torch_sparsegrad {

// Packs a batch of raw rows into two tensors, the bytes and their splits, as Encoder.pack does.
inline std::vector<at::Tensor> pack(const std::vector<std::vector<std::string>>& rows) {
  std::vector<uint8_t> text;
  std::vector<int64_t> splits{0};
  for (const std::vector<std::string>& row : rows) {
    for (const std::string& cell : row) {
      text.insert(text.end(), cell.begin(), cell.end());
      splits.push_back(static_cast<int64_t>(text.size()));
    }
  }
  return {at::tensor(text, at::kByte), at::tensor(splits, at::kLong)};
}

// Any number of threads may call any method at once. A call that is refused throws a
// std::exception, and leaves the server as it was.
class Server {
 public:
  // A package holds machine code, so load only packages that you trust. Up to `calls_at_once`
  // threads can score at a time, and any others wait.
  explicit Server(const std::string& package_path,
                  size_t calls_at_once = std::thread::hardware_concurrency()) {
    const c10::InferenceMode no_gradients;
    const c10::Stack package = call(service("open_package"), {package_path});
    signature_ = package[1];
    receiver_ = package[2];
    state_ = package[3].toTensorVector();
    num_read_ = package[4].toInt();
    columns_ = package[5].to<std::vector<std::string>>();
    header_ = package[6].to<std::vector<std::string>>();
    if (!header_.empty()) {
      separator_ = header_.front();
      header_.erase(header_.begin());
    }
    load_program(package[0].toTensor(), std::max<size_t>(calls_at_once, 1));
  }

  // Runs the model. Its inputs and outputs are in the order of the example that it was saved with.
  std::vector<at::Tensor> score(const std::vector<at::Tensor>& inputs) const {
    const c10::InferenceMode no_gradients;
    std::vector<at::Tensor> all = call(check_inputs_, {signature_, inputs})[0].toTensorVector();
    std::unique_lock door(door_);
    const std::shared_lock reading(tensors_);
    door.unlock();
    all.insert(all.end(), state_.begin(), state_.begin() + num_read_);
    return program_->boxed_run(std::move(all));
  }

  // Scores raw rows with a model that has an encoder. Each row has the cells of `columns()`, as the
  // log spells them.
  std::vector<at::Tensor> score_rows(const std::vector<std::vector<std::string>>& rows) const {
    if (columns_.empty()) {
      throw std::invalid_argument(
          "this model has no encoder, so it takes tensors and not rows; call score");
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].size() != columns_.size()) {
        throw std::invalid_argument(c10::str("row ", i, " has ", rows[i].size(),
                                             " cells, but the model reads ", columns_.size()));
      }
    }
    return score(pack(rows));
  }

  // Applies a result of ChangeTracker.take, given as a safetensors file or as its tensors. Each
  // call of `score` sees all of a change or none of it, and waits only while the rows are copied
  // in.
  void apply(const std::string& changes_path) { apply_with("prepare_file", {changes_path}); }

  void apply(const std::map<std::string, at::Tensor>& changes) {
    std::vector<std::string> names;
    std::vector<at::Tensor> tensors;
    for (const auto& [name, tensor] : changes) {
      names.push_back(name);
      tensors.push_back(tensor);
    }
    apply_with("prepare_changes", {names, tensors});
  }

  // The columns that the model's encoder reads. The list is empty if the model has no encoder.
  const std::vector<std::string>& columns() const { return columns_; }

  // For a model that `torch-sparsegrad train` made: all the columns of its log, and their
  // separator.
  const std::vector<std::string>& header() const { return header_; }
  const std::string& separator() const { return separator_; }

 private:
  static c10::OperatorHandle service(const std::string& name) {
    const auto found =
        c10::Dispatcher::singleton().findSchema({"_torch_sparsegrad_serving::" + name, ""});
    if (!found) {
      throw std::runtime_error("libtorch_sparsegrad.so is not loaded; link it with --no-as-needed");
    }
    return *found;
  }

  static c10::Stack call(const c10::OperatorHandle& op, c10::Stack stack) {
    op.callBoxed(stack);
    return stack;
  }

  // LibTorch's loader takes only a path, so the program goes through a temporary file.
  void load_program(const at::Tensor& code, size_t calls_at_once) {
    std::string path = std::filesystem::temp_directory_path() / "torch_sparsegrad_XXXXXX.pt2";
    const int file = mkstemps(path.data(), sizeof(".pt2") - 1);
    if (file < 0) {
      throw std::system_error(errno, std::generic_category(), path);
    }
    close(file);
    const auto remove = [](const std::string* own) { unlink(own->c_str()); };
    const std::unique_ptr<std::string, decltype(remove)> removed_at_the_end(&path, remove);
    const auto* bytes = static_cast<const char*>(code.const_data_ptr());
    if (!std::ofstream(path, std::ios::binary).write(bytes, code.numel()).flush()) {
      throw std::system_error(errno, std::generic_category(), path);
    }
    program_ = std::make_unique<torch::inductor::AOTIModelPackageLoader>(
        path, "model", /*run_single_threaded=*/false, calls_at_once);
  }

  void apply_with(const std::string& prepare, c10::Stack arguments) {
    const c10::InferenceMode no_gradients;
    const std::scoped_lock one_at_a_time(applying_);
    arguments.insert(arguments.begin(), {receiver_, state_});
    // After the swap, `other` holds the tensors that were outgrown, so they are freed after the
    // readers' lock is released.
    std::vector<at::Tensor> other = call(service(prepare), arguments)[0].toTensorVector();
    const c10::OperatorHandle commit = service("commit_changes");
    const std::scoped_lock no_new_readers(door_);
    const std::scoped_lock writing(tensors_);
    call(commit, {receiver_});
    state_.swap(other);
  }

  const c10::OperatorHandle check_inputs_ = service("check_inputs");
  c10::IValue signature_;
  c10::IValue receiver_;
  std::vector<at::Tensor> state_;
  int64_t num_read_ = 0;  // how many leading tensors of state_ the program reads
  std::vector<std::string> columns_;
  std::vector<std::string> header_;
  std::string separator_;
  std::unique_ptr<torch::inductor::AOTIModelPackageLoader> program_;
  std::mutex applying_;
  mutable std::mutex door_;  // a shared mutex alone would let busy readers starve a change
  mutable std::shared_mutex tensors_;
};

}  // namespace torch_sparsegrad
