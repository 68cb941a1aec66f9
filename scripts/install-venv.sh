#!/usr/bin/env bash
# install-venv.sh FOLDER REQUIREMENTS [PYTHON]: makes FOLDER an environment with those pinned packages.
# The default is Python 3.12, which MaxText needs.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1 requirements=$2

cmp --silent "$requirements" "$folder/installed.txt" && exit

if ! uv --version &> /dev/null; then
  python3 -m venv .venv-uv
  .venv-uv/bin/pip install --quiet uv
  PATH=$PWD/.venv-uv/bin:$PATH
fi

# uv brings its own certificates, which lack any that the system's administrator has added.
system_certificates=/etc/ssl/certs/ca-certificates.crt
[[ -f $system_certificates ]] && export SSL_CERT_FILE=${SSL_CERT_FILE:-$system_certificates}

# uv finds or downloads the interpreter, but cannot see one of pyenv's that is not selected.
python=3.12
for candidate in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
  [[ -x $candidate ]] && python=$candidate
done

[[ -x $folder/bin/python ]] || uv venv --no-project --python "${3:-$python}" "$folder"
# Importing MaxText takes three times as long without compiled bytecode.
uv pip install --quiet --python "$folder" --compile-bytecode --no-deps --requirement "$requirements"
cp "$requirements" "$folder/installed.txt"
