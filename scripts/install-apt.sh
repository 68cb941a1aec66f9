#!/usr/bin/env bash
# install-apt.sh [--check] PACKAGE...: installs those of the system's packages that are missing, through sudo unless
# root runs it. With --check it installs nothing, and fails if any is missing.
set -euo pipefail
check=false
[[ $1 == --check ]] && check=true && shift

if ! command -v apt-get > /dev/null; then
  echo "This system has no apt. Going on as if it had its own form of: $*" >&2
  exit
fi

missing=()
for package; do
  [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2> /dev/null) == installed ]] ||
    missing+=("$package")
done
((${#missing[@]})) || exit 0
$check && exit 1

echo "Installing ${missing[*]}"
apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
if ((EUID != 0)); then
  command -v sudo > /dev/null || { echo "That needs root, and this system has no sudo." >&2 && exit 1; }
  apt=(sudo "${apt[@]}")
fi
"${apt[@]}" update
"${apt[@]}" install --no-install-recommends "${missing[@]}"
