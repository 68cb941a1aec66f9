#!/usr/bin/env bash
# install-overlay.sh NAME: installs requirements/NAME.txt into .venv-NAME, and prints that folder.
# On PYTHONPATH it puts those releases before the ones in .venv, which `make oracles` has made.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/.venv-$1 requirements=requirements/$1.txt

if ! cmp --silent "$requirements" "$folder/installed.txt"; then
  PATH=$PATH:$(dirname "$(realpath .venv)")/.venv-uv/bin
  system_certificates=/etc/ssl/certs/ca-certificates.crt
  [[ -f $system_certificates ]] && export SSL_CERT_FILE=${SSL_CERT_FILE:-$system_certificates}
  rm -rf "$folder"
  uv pip install --quiet --python .venv --compile-bytecode --no-deps --target "$folder" \
    --requirement "$requirements"
  cp "$requirements" "$folder/installed.txt"
fi
echo "$folder"
