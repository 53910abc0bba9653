// The ops behind tsg.serving, apply_changes and the C++ server. The server's header is installed
// with the library that it calls, so these schemas are not frozen, and may change together with it.
#include "ops/handles.h"
#include "ops/register.h"
#include "serving/receiver.h"
#include "serving/signature.h"

namespace tsg {
namespace {

constexpr int64_t kPackageFormat = 1;

template <class Work>
auto naming_file(const std::string& path, const Work& work) {
  try {
    return work();
  } catch (...) {
    rethrow_with_prefix(path + ": ");
  }
}

int64_t digest_tensors(const Texts& names, const Tensors& tensors) {
  return NamedTensors(names, tensors).digest();
}

Tensor make_receiver(const std::vector<int64_t>& fields, const Texts& names, int64_t outline,
                     const Tensors& state) {
  return Handles<Receiver>::give(std::make_shared<Receiver>(fields, names, outline, state));
}

Tensors prepare_changes(const Tensor& receiver, const Tensors& state, const Texts& names,
                        const Tensors& changes) {
  return Handles<Receiver>::find("receiver", receiver).prepare(state, {names, changes});
}

Tensors prepare_file(const Tensor& receiver, const Tensors& state, const std::string& path) {
  return naming_file(path, [&] {
    return Handles<Receiver>::find("receiver", receiver).prepare(state, NamedTensors::read(path));
  });
}

void commit_changes(const Tensor& receiver) {
  Handles<Receiver>::find("receiver", receiver).commit();
}

Tensors check_inputs(const Tensor& signature, const Tensors& inputs) {
  return Handles<Signature>::find("signature", signature).check(inputs);
}

NamedTensors read_package(const std::string& path) {
  NamedTensors package = NamedTensors::read(path);
  const int64_t format = package.format("package");
  require(format > 0, "it is not a package that tsg.serving.save wrote");
  require(format <= kPackageFormat, "it has format ", format,
          ", so upgrade torch_sparsegrad: this version reads up to ", kPackageFormat);
  require(package.is_sealed_by("package"),
          "it is damaged: a part of it is missing or altered; copy or save the package again");
  return package;
}

using OpenPackage = std::tuple<Tensor, Tensor, Tensor, Tensors, int64_t, Texts, Texts, Texts>;

// Returns a package's contents. Its program takes the model's inputs, followed by the first
// `num_read` tensors of the state.
OpenPackage open_package(const std::string& path) {
  return naming_file(path, [&] {
    const NamedTensors package = read_package(path);
    Tensors state;
    while (package.has(join("state/", state.size()))) {
      state.push_back(package[join("state/", state.size())]);
    }
    const int64_t num_read = package.numbers("num_read").at(0);
    require_count("num_read", num_read, std::ssize(state));
    return OpenPackage{package["program"],
                       Handles<Signature>::give(std::make_shared<Signature>(package)),
                       make_receiver(package.numbers("parts"), package.texts("part names"),
                                     package.numbers("outline").at(0), state),
                       state,
                       num_read,
                       package.texts("columns"),
                       package.texts("row"),
                       package.texts("python")};
  });
}

}  // namespace

STABLE_TORCH_LIBRARY(_torch_sparsegrad_serving, library) {
  library.def("digest(str[] names, Tensor[] tensors) -> int");
  library.def("make_receiver(int[] fields, str[] names, int outline, Tensor[] state) -> Tensor");
  library.def(
      "prepare_changes(Tensor receiver, Tensor[] state, str[] names, Tensor[] changes) -> "
      "Tensor[]");
  library.def("prepare_file(Tensor receiver, Tensor[] state, str path) -> Tensor[]");
  library.def("commit_changes(Tensor receiver) -> ()");
  library.def("check_inputs(Tensor signature, Tensor[] inputs) -> Tensor[]");
  library.def(
      "open_package(str path) -> (Tensor program, Tensor signature, Tensor receiver, "
      "Tensor[] state, int num_read, str[] columns, str[] row, str[] python)");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_sparsegrad_serving, CompositeExplicitAutograd, library) {
  implement<digest_tensors>(library, "digest", "");
  implement<make_receiver>(library, "make_receiver", "");
  implement<prepare_changes>(library, "prepare_changes", "");
  implement<prepare_file>(library, "prepare_file", "");
  implement<commit_changes>(library, "commit_changes", "");
  implement<check_inputs>(library, "check_inputs", "");
  implement<open_package>(library, "open_package", "");
}

}  // namespace tsg
