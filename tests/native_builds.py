"""Builds the library under a sanitiser, and runs Python on it.

python tests/native_builds.py -m pytest    # on the CPU kernels, under ASan and UBSan
"""

import os
import sys

from processes import ROOT, run

_OPTIONS = {
    # Leak detection is off, because Python and torch free little at exit.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    "TSAN_OPTIONS": "halt_on_error=1:allocator_may_return_null=1",
}


def build(backend, sanitiser, *more, out=None):
    out = out or ROOT / "build" / "native" / f"{backend}-{sanitiser}"
    settings = (f"PYTHON={sys.executable}", f"BACKEND={backend}", f"SANITIZE={sanitiser}")
    relative = os.path.relpath(out, ROOT)
    run(
        "make",
        f"-j{os.cpu_count()}",
        "-f",
        "tests/native/build.mk",
        *settings,
        f"OUT={relative}",
        *more,
        timeout=1800,
    )
    return out / "library.so"


def environment(library, sanitiser):
    """Returns the environment variables that run Python on a sanitised library.

    The sanitiser's runtime must load first, and needs libstdc++ beside it to intercept exceptions.
    """
    names = ({"address": "libasan.so", "thread": "libtsan.so"}[sanitiser], "libstdc++.so")
    paths = [
        run(os.environ.get("CXX", "g++"), f"-print-file-name={name}").stdout.strip()
        for name in names
    ]
    alone = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if sanitiser == "thread" else {}
    return (
        _OPTIONS
        | alone
        | {"LD_PRELOAD": " ".join(paths), "_TORCH_SPARSEGRAD_LIBRARY": str(library)}
    )


if __name__ == "__main__":
    variables = os.environ | environment(build("cpu", "address"), "address")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
