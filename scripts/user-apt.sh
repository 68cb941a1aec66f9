#!/usr/bin/env bash
# user-apt.sh apt-get|apt-cache ARGUMENT...: runs that program on package lists of the checkout's own, so that any
# user can download packages and their sources. They come from this system's mirrors, and are those of Debian 12 or
# Ubuntu 24.04 whichever release this system is.
set -euo pipefail
source /etc/os-release
case $ID in
  debian) release=bookworm ;;
  ubuntu) release=noble ;;
  *) echo "This step downloads packages of Debian or Ubuntu, and needs one of the two." >&2 && exit 1 ;;
esac
state=$(realpath "$(dirname "$0")/..")/build/apt
options=(-qq -o Dir::State::Lists="$state/lists" -o Dir::Cache="$state" -o Dir::Etc::SourceList=/dev/null
  -o Dir::Etc::SourceParts="$state/sources" -o Dir::State::Status=/dev/null -o APT::Sandbox::User="$(id -un)"
  -o Acquire::Languages=none)

if [[ ! -f $state/updated || $(find "$state/updated" -mtime +0) ]]; then
  rm -rf "$state"
  mkdir -p "$state"/{lists/partial,sources}
  for file in /etc/apt/sources.list /etc/apt/sources.list.d/*.{list,sources}; do
    [[ -f $file && -r $file ]] || continue
    sed -E -e "s/ $VERSION_CODENAME\b/ $release/g" -e '/^deb-src /d; s/^deb (.*)/&\ndeb-src \1/' \
      -e 's/^Types:.*/Types: deb deb-src/' "$file" > "$state/sources/${file##*/}"
  done
  # A third party's repository may be out of reach or have no sources. Nothing here comes from one.
  if apt-get "${options[@]}" update >&2; then touch "$state/updated"; fi
fi
exec "$1" "${options[@]}" "${@:2}"
