#!/usr/bin/env bash
# install-conda.sh FOLDER SPEC...: makes FOLDER an environment with those packages of conda-forge, unless it is one.
# It needs neither root nor conda.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1
shift

[[ -f $folder/installed.txt && $(< "$folder/installed.txt") == "$*" ]] && exit

echo "Installing from conda-forge into $folder: $*" >&2
scripts/install-venv.sh .venv-conda requirements/conda.txt '>=3.10'
mkdir -p "$folder"
.venv-conda/bin/python scripts/conda_install.py "$(realpath "$folder")" "$@"
echo "$*" > "$folder/installed.txt"
