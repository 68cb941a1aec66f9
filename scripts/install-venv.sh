#!/usr/bin/env bash
# install-venv.sh FOLDER REQUIREMENTS [PYTHON]: makes FOLDER an environment with those pinned packages.
# PYTHON is a path or a range of versions. The default is Python 3.12, which MaxText needs.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1 requirements=$2

cmp --silent "$requirements" "$folder/installed.txt" && exit

# Prints the path of a Python 3.12 that has its headers. If the machine has none, it installs conda-forge's.
default_python() {
  local has_headers='import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
  for python in .venv-build/bin/python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python python3.12; do
    "$python" -c "$has_headers" &> /dev/null && command -v "$python" && return
  done
  scripts/install-conda.sh .venv-python python=3.12 && echo .venv-python/bin/python
}

if [[ ! -x $folder/bin/python ]]; then
  python=${3:-$(default_python)}
  scripts/uv.sh venv --quiet --no-project --python "$python" "$folder"
fi
# Importing MaxText takes three times as long without compiled bytecode.
scripts/uv.sh pip install --quiet --python "$folder" --compile-bytecode --no-deps --requirement "$requirements"
cp "$requirements" "$folder/installed.txt"
