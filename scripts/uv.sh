#!/usr/bin/env bash
# Runs uv, which it first installs into .venv-uv unless it is on the PATH.
set -euo pipefail
scripts=$(realpath "$(dirname "$0")")
folder=${scripts%/*}/.venv-uv

# Debian and Ubuntu come without pip and ensurepip, but anyone can download their package of pip and unpack it.
install_uv() {
  local scratch
  scratch=$(mktemp -d)
  if ! python3 -m pip --version &> /dev/null; then
    PYTHONPATH=$(python3 -c 'import ensurepip; print(*ensurepip.__path__)' 2> /dev/null)/_bundled || true
    if ! compgen -G "$PYTHONPATH/pip-*.whl" > /dev/null; then
      (cd "$scratch" && "$scripts/user-apt.sh" apt-get download python3-pip-whl && dpkg -x ./*.deb .)
      PYTHONPATH=$scratch/usr/share/python-wheels
    fi
    PYTHONPATH=$(echo "$PYTHONPATH"/pip-*.whl)
    export PYTHONPATH
  fi
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-warn-script-location --upgrade --target "$folder" uv
  rm -rf "$scratch"
}

PATH=$folder/bin:$PATH
if ! uv --version &> /dev/null; then
  mkdir -p "$folder"
  (install_uv) >&2
  hash -r
fi

source "$scripts/certificates.sh"
exec uv "$@"
