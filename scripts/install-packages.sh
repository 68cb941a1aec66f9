#!/usr/bin/env bash
# Installs the system packages that the build needs, and those given as arguments, unless they are there.
set -euo pipefail
cd "$(dirname "$0")/.."

mapfile -t libraries < <(sed -n 's/^require_package(\([^ ]*\) .*/\1/p' cmake/dependencies.cmake)
wanted=(ca-certificates cmake curl g++ ninja-build "${libraries[@]}" "$@")

if ! command -v apt-get > /dev/null; then
  echo "This system has no apt. Going on as if it had its own form of: ${wanted[*]}" >&2
  exit
fi

missing=()
for package in "${wanted[@]}"; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2> /dev/null) == installed ]] ||
    missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]}"
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
((EUID == 0)) || apt=(sudo "${apt[@]}")
"${apt[@]}" update
"${apt[@]}" install --no-install-recommends "${missing[@]}"
