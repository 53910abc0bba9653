"""Builds the kernels: a CPU library always, and a CUDA library where that is possible.

Both use LibTorch's stable ABI and neither links to Python, so one wheel serves every torch from
2.11 on. TORCH_SPARSEGRAD_CUDA=0 leaves the CUDA library out, and =1 makes its absence an error.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup

if "CUDA_HOME" not in os.environ and shutil.which("nvcc"):
    # torch assumes that the toolkit is two folders above nvcc, which is wrong if nvcc is a wrapper
    # script. A dry run of nvcc prints the real folder.
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
    if top := re.search(r"^#\$ TOP=(.*)$", plan.stderr, re.MULTILINE):
        os.environ["CUDA_HOME"] = os.path.normpath(top[1])

from torch.utils import cpp_extension

SOURCE = Path("csrc")
# The folders whose kernels are written once for both devices. tests/native/build.mk repeats the
# list.
SUBJECTS = ("device", "lookup", "index", "exchange", "ragged", "features", "csr")
KERNELS = tuple(f"{subject}/*.cpp" for subject in SUBJECTS)
FOR_BOTH_DEVICES = (*KERNELS, "rules/*.cpp")
# These files may be loaded only once in a process, so only the CPU library has them.
LOADED_ONCE = ("schemas.cpp", "services.cpp")
COMMON_FLAGS = ["-std=c++20", "-O3", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
HOST_FLAGS = [
    "-g0",
    "-fvisibility=hidden",
    "-fopenmp-simd",
    "-fno-math-errno",  # lets sqrt vectorise
    "-fno-trapping-math",  # lets loops with conditionals vectorise
    "-ffp-contract=off",  # fused multiply-adds would make results differ between processors
]
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCE.glob(pattern))


def include_dirs(device: str) -> list[str]:
    return [str(SOURCE.resolve()), str((SOURCE / device).resolve())]


def source_including(paths: list[str], name: str) -> str:
    """Writes a source file that includes `paths`, so that their shared headers are parsed once."""
    source = Path("build", "sources", name)
    text = "".join(f'#include "{Path(path).relative_to(SOURCE)}"\n' for path in paths)
    if not source.exists() or source.read_text() != text:
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    return str(source)


def cpu_library() -> Extension:
    ops = source_including(sources("ops/*.cpp"), "cpu_ops.cpp")
    serving = source_including(sources("serving/*.cpp"), "serving.cpp")
    return cpp_extension.CppExtension(
        "torch_sparsegrad.libtorch_sparsegrad",
        [ops, serving, *sources(*FOR_BOTH_DEVICES, "cpu/*.cpp")],
        depends=sources("*/*.h", "ops/*.cpp", "serving/*.cpp"),
        include_dirs=include_dirs("cpu"),
        extra_compile_args=COMMON_FLAGS + HOST_FLAGS,
        py_limited_api=True,
    )


def why_no_cuda() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA"
    nvcc = Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")
    if not nvcc.exists():
        return "nvcc was not found; put it on PATH or set CUDA_HOME"
    release = re.search(r"release (\d+)\.", subprocess.check_output([nvcc, "--version"], text=True))
    if release is None or release[1] != torch.version.cuda.split(".")[0]:
        return f"{nvcc} does not suit the CUDA {torch.version.cuda} of torch {torch.__version__}"
    return None


def shared_cuda_sources() -> list[str]:
    """Wraps the kernels that both devices share in .cu files, as torch gives nvcc no .cpp file."""
    # With three parts, none takes longer to compile than FTRL's rule.
    kernels, parts = sources(*KERNELS), 3
    groups = [kernels[i::parts] for i in range(parts)] + [[rule] for rule in sources("rules/*.cpp")]
    return [source_including(group, f"shared_{i}.cu") for i, group in enumerate(groups)]


def cuda_libraries() -> list[Extension]:
    wanted = os.environ.get("TORCH_SPARSEGRAD_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"TORCH_SPARSEGRAD_CUDA is {wanted!r}, but must be 0 or 1")
    obstacle = "TORCH_SPARSEGRAD_CUDA is 0" if wanted == "0" else why_no_cuda()
    if obstacle:
        if wanted == "1":
            sys.exit(f"torch_sparsegrad cannot be built for CUDA: {obstacle}")
        print(f"torch_sparsegrad is built for the CPU alone: {obstacle}", file=sys.stderr)
        return []
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", DEFAULT_ARCHITECTURES)
    ops = [path for path in sources("ops/*.cpp") if Path(path).name not in LOADED_ONCE]
    library = cpp_extension.CUDAExtension(
        "torch_sparsegrad.libtorch_sparsegrad_cuda",
        [source_including(ops, "cuda_ops.cpp"), *shared_cuda_sources(), *sources("cuda/*.cu")],
        depends=sources("*/*.h", "ops/*.cpp", *FOR_BOTH_DEVICES),
        include_dirs=include_dirs("cuda"),
        define_macros=[("USE_CUDA", None)],
        extra_compile_args={
            "cxx": COMMON_FLAGS + HOST_FLAGS,
            # Without --fmad=false, fused and unfused training would round differently.
            "nvcc": [
                *COMMON_FLAGS,
                "--extended-lambda",
                "--fmad=false",
                "-Xcompiler=-fvisibility=hidden",
            ],
        },
        py_limited_api=True,
    )
    # Linking the CUDA runtime statically lets the library load beside a torch with another CUDA
    # version.
    library.libraries = [name for name in library.libraries if name != "cudart"]
    library.libraries += ["cudart_static", "dl", "rt", "pthread"]
    return [library]


class BuildLibraries(cpp_extension.BuildExtension):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs, no_python_abi_suffix=True)

    def build_extension(self, extension: Extension) -> None:
        # Both libraries compile csrc/ops, with different flags, so each needs its own build folder.
        shared_folder: str = self.build_temp
        self.build_temp: str = os.path.join(shared_folder, extension.name)
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = shared_folder


os.environ.setdefault("MAX_JOBS", str(os.cpu_count() or 1))
# tools/build_cuda_wheel.sh skips the CPU library, because its check takes that from `make build`.
cpu_libraries = [] if os.environ.get("_TORCH_SPARSEGRAD_CUDA_ALONE") else [cpu_library()]
setup(
    ext_modules=cpu_libraries + cuda_libraries(),
    cmdclass={"build_ext": BuildLibraries},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
