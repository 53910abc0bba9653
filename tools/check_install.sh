#!/usr/bin/env bash
# Installs the sdist, the wheel and the last commit's git URL with one plain pip command each, in a
# new environment outside the checkout, and runs the README's quick start and the click example.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

copy_sources "$work/source"
"$PYTHON" -m build --no-isolation --outdir "$work/dist" "$work/source" >"$work/build.log" 2>&1 ||
  { cat "$work/build.log"; exit 1; }
cp -r examples "$work/examples"
awk '/^```python/ {inside = 1; next} inside && /^```/ {exit} inside' README.md >"$work/quick_start.py"
cd "$work"

for package in "$(echo dist/*.whl)[examples]" "$(echo dist/*.tar.gz)[examples]" \
  "torch_sparsegrad[examples] @ git+file://localhost$root"; do
  echo "== pip install $package"
  rm -rf env
  "$PYTHON" -m venv env
  env/bin/python -m pip install --quiet "$package"
  env/bin/python quick_start.py
  env/bin/python examples/train_click.py 2>progress.log || { cat progress.log; exit 1; }
done
echo "The install checks passed."
