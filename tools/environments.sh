# Shared by the checks that need environments of their own. Source it from the repository's root.
PYTHON=${PYTHON:-python3}
ENVS=${ENVS:-$PWD/build/envs}

# environment NAME REQUIREMENT...: makes or reuses $ENVS/NAME.
environment() {
  local folder=$ENVS/$1
  shift
  [ -d "$folder" ] || "$PYTHON" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --no-compile "$@"
}

# copy_sources FOLDER: the working tree without its builds, so that no library is stale or replaced.
copy_sources() {
  rm -rf "$1"
  mkdir -p "$1"
  tar -c --exclude='*.so' --exclude=__pycache__ \
    setup.py pyproject.toml MANIFEST.in README.md CHANGELOG.md Makefile requirements csrc torch_sparsegrad \
    tests examples benchmarks docs tools | tar -x -C "$1"
}

# Packages are installed uncompiled, so Python must be free to cache what it imports.
unset PYTHONDONTWRITEBYTECODE
