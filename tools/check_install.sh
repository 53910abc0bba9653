#!/usr/bin/env bash
# Installs the sdist, the wheel and the last commit's git URL with one plain pip command each, in a
# new environment outside the checkout. There it runs the README's program, and then the command on
# a folder of logs: CLICK_LOG, in Criteo's format, or a small one of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

copy_sources "$work/source"
"$PYTHON" -m build --no-isolation --outdir "$work/dist" "$work/source" >"$work/build.log" 2>&1 ||
  { cat "$work/build.log"; exit 1; }
cp tools/check_command.py "$work"
log=${CLICK_LOG:+$(realpath "$CLICK_LOG")}
awk '/^```python/ {inside = 1; next} inside && /^```/ {exit} inside' README.md >"$work/quick_start.py"
cd "$work"

for package in dist/*.whl dist/*.tar.gz "git+file://localhost$root"; do
  echo "== pip install $package"
  rm -rf env
  "$PYTHON" -m venv env
  env/bin/python -m pip install --quiet "$package"
  env/bin/python check_command.py env/bin/torch-sparsegrad "$log"
  env/bin/python quick_start.py
done

echo "== a package, and the C++ server from the installed header"
env/bin/torch-sparsegrad train --data logs --out packaged --package int8 --sweep >/dev/null
cmake -S "$root/examples/serve" -B serve -Dtorch_sparsegrad_DIR="$(env/bin/torch-sparsegrad cmake-dir)" \
  -DPYTHON="$work/env/bin/python" >/dev/null
cmake --build serve >/dev/null
serve/serve packaged/model.tsg --text "$(head -n 1 logs/day_0.tsv)"
echo "The install checks passed."
