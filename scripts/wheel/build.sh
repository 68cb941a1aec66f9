#!/usr/bin/env bash
# build.sh ARCH FOLDER: builds the wheels and the single-file program for that processor, and puts them into FOLDER.
set -euo pipefail
cd "$(dirname "$0")/../.."
dist=$(realpath --canonicalize-missing "$2")
scripts/wheel/build-libraries.sh "$1"
source scripts/wheel/environment.sh "$1"

notices=$WHEEL_FOLDER/libraries/third-party-licenses.txt
{
  echo "tensorferry's program and Python extension contain these libraries, built from Debian's or Ubuntu's sources."
  echo "They also contain parts of GCC's libstdc++ and libgcc, under the GCC Runtime Library Exception."
  find "$WHEEL_FOLDER/libraries/licenses" -type f ! -name 'libgtest-*' -print0 | sort -z | xargs -0 cat
} > "$notices"

raw=$WHEEL_FOLDER/raw
rm -rf "$raw"
# The wheel of Python 3.12 serves every later release. ccache spares the second build all but the bindings.
for version in 3.11 3.12; do
  venv=$PWD/build-wheel/venv-$version
  scripts/install-conda.sh "build-wheel/python-$version" "python=$version"
  scripts/install-venv.sh "$venv" requirements/wheel.txt "build-wheel/python-$version/bin/python"
  if ! grep --quiet '^======== nanobind' "$notices"; then
    printf '\n======== nanobind ========\n\n' >> "$notices"
    find "$venv"/lib/*/site-packages/nanobind* -type f -name 'LICENSE*' -exec cat {} + >> "$notices"
  fi
  _PYTHON_HOST_PLATFORM=linux-$WHEEL_ARCH SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-$WHEEL_ARCH-linux-gnu.so \
    "$venv/bin/python" -m build --wheel --no-isolation --outdir "$raw" -Cbuild-dir="$WHEEL_FOLDER/$version"
done

# There is nothing for auditwheel to copy in. It tags each wheel with the oldest glibc that it runs on.
mkdir -p "$dist"
rm -f "$dist"/tensorferry-*"$WHEEL_ARCH"{,.whl}
PATH=$venv/bin:$PATH auditwheel repair --only-plat --plat auto --wheel-dir "$dist" "$raw"/*.whl

release=$(basename "$raw"/*abi3*.whl | cut -d- -f1,2)
"$triple-strip" -o "$dist/$release-linux-$WHEEL_ARCH" "$WHEEL_FOLDER/$version/tensorferry"
cp "$notices" "$dist/$release-third-party-licenses.txt"
