#!/usr/bin/env bash
# Installs what the build and the tests need, unless it is there. It takes the system's packages if they are recent
# enough and it may install them, and otherwise puts environment.yml into .venv-build, where the Makefile looks first.
# PACKAGES=system or PACKAGES=conda-forge makes that choice.
set -euo pipefail
cd "$(dirname "$0")/.."

mapfile -t packages < <(scripts/library-packages.sh)
packages+=(ca-certificates cmake curl g++ libgmock-dev libgtest-dev ninja-build python3-dev time)

system_will_do() {
  local ID='' VERSION_ID=''
  [[ -f /etc/os-release ]] && eval "$(grep -E '^(VERSION_)?ID=' /etc/os-release)"
  case $ID in
    debian) ((${VERSION_ID:-99} >= 12)) || return ;;
    ubuntu) ((${VERSION_ID%.*} >= 24)) || return ;;
    *) return 1 ;;
  esac
  ((EUID == 0)) || scripts/install-apt.sh --check "${packages[@]}" || sudo --non-interactive true &> /dev/null
}

if [[ -z ${PACKAGES:-} ]]; then
  PACKAGES=conda-forge
  [[ ! -d .venv-build ]] && system_will_do && PACKAGES=system
fi

case $PACKAGES in
  system)
    if [[ -d .venv-build ]]; then
      echo "The build would still use conda-forge's packages. First run: rm -r .venv* build" >&2
      exit 1
    fi
    scripts/install-apt.sh "${packages[@]}"
    ;;
  conda-forge)
    # A build folder remembers its compiler.
    [[ -d .venv-build ]] || rm -f build*/CMakeCache.txt
    mapfile -t specs < <(sed -n '/^dependencies:/,$s/^  - //p' environment.yml)
    scripts/install-conda.sh .venv-build "${specs[@]}"
    ;;
  *) echo "PACKAGES is system or conda-forge, and not $PACKAGES." >&2 && exit 1 ;;
esac
