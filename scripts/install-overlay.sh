#!/usr/bin/env bash
# install-overlay.sh NAME: installs requirements/NAME.txt into .venv-NAME, and prints that folder.
# On PYTHONPATH it puts those releases before the ones in .venv, which `make oracles` has made.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/.venv-$1 requirements=requirements/$1.txt

if ! cmp --silent "$requirements" "$folder/installed.txt"; then
  rm -rf "$folder"
  scripts/uv.sh pip install --quiet --python .venv --compile-bytecode --no-deps --target "$folder" \
    --requirement "$requirements"
  cp "$requirements" "$folder/installed.txt"
fi
echo "$folder"
