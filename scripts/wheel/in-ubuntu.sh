#!/usr/bin/env bash
# in-ubuntu.sh FOLDER COMMAND...: runs a command as an ordinary user of a bare Ubuntu 22.04, whose home is FOLDER.
# That system has python3, git and make, and has neither a compiler nor pip nor sudo. The script itself needs root.
set -euo pipefail
((EUID == 0)) || exec sudo "$0" "$@"
home=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
root=$PWD/build-wheel/ubuntu

make_root() {
  scripts/install-apt.sh debootstrap
  rm -rf --one-file-system "$root"
  # Debian lacks Ubuntu's keys, so debootstrap's own mirror is reached over TLS.
  local mirror
  mirror=$(sed -n 's|.*default_mirror http\(://archive.*\)|https\1|p' /usr/share/debootstrap/scripts/jammy)
  [[ $(uname -m) == x86_64 ]] || mirror=
  unshare --mount debootstrap --variant=minbase --components=main,universe \
    --include=ca-certificates,git,make,python3 jammy "$root" $mirror
  # It reaches the network as this machine does.
  cp /etc/hosts "$root/etc"
  cp --recursive /usr/local/share/ca-certificates "$root/usr/local/share"
  chroot "$root" update-ca-certificates
  chroot "$root" useradd --create-home --uid 1000 user
  touch "$root.done"
}

mkdir -p build-wheel
exec {lock}> "$root.lock"
flock "$lock"
[[ -f $root.done ]] || make_root >&2
exec {lock}>&-

owner=$(stat --format=%u:%g "$home")
trap 'chown --recursive --no-dereference "$owner" "$home"' EXIT
chown --recursive --no-dereference 1000:1000 "$home"
export root home
unshare --mount bash -ec '
  mount --bind "$root" "$root"
  mount --rbind /dev "$root/dev"
  mount --rbind /proc "$root/proc"
  mount --rbind /sys "$root/sys"
  mount --bind "$home" "$root/home/user"
  exec chroot --userspec=1000:1000 "$root" env --ignore-environment --chdir=/home/user HOME=/home/user \
    PATH=/usr/bin:/bin LANG=C.UTF-8 "$@"' bash "$@"
