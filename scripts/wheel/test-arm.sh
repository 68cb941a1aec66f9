#!/usr/bin/env bash
# test-arm.sh FOLDER FILTER: builds the aarch64 wheels into FOLDER, and tests that build under QEMU on glibc 2.28.
# It runs the kernels' tests on three processors, the main job, and the C++ tests that FILTER matches.
set -euo pipefail
cd "$(dirname "$0")/../.."
scripts/wheel/build.sh aarch64 "$1"
scripts/wheel/build-libraries.sh aarch64 libgtest-dev
dist=$(realpath "$1") model=$PWD/$(scripts/download-model.sh) jobs=$PWD/tests/installed
source scripts/wheel/environment.sh aarch64

# With the wheel's flags, ccache has the library's objects.
cmake -S . -B "$WHEEL_FOLDER/tests" --log-level=WARNING -DCMAKE_UNITY_BUILD=ON -DTENSORFERRY_TESTS=ON
cmake --build "$WHEEL_FOLDER/tests" --target unit_tests

emulator=()
[[ $(uname -m) == aarch64 ]] || emulator=(qemu-execve-aarch64 -L "$WHEEL_FOLDER/tools/$triple/sysroot")
unit_tests=("${emulator[@]}" "$WHEEL_FOLDER/tests/unit_tests" --gtest_brief=1)

# These have NEON alone, SVE of 256 bits, and SVE2 of 128 bits as Grace and Axion do.
for processor in neoverse-n1 neoverse-v1 neoverse-n2; do
  echo "The kernels on $processor"
  QEMU_CPU=$processor "${unit_tests[@]}" --gtest_filter='Cast.*:Checksum.*:LowRank.*:Product.*:Quantize.*:StridedCopy.*:Sums.*'
done
# QEMU emulates this one fastest.
export QEMU_CPU=neoverse-n1

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
(cd "$scratch" && "$jobs/job.sh" "$model" "${emulator[@]}" "$dist"/tensorferry-*-linux-aarch64)
for version in 3.11 3.12; do
  python=$WHEEL_FOLDER/python-$version
  CONDA_SUBDIR=linux-aarch64 scripts/install-conda.sh "$python" "python=$version"
  scripts/uv.sh pip install --quiet --python "build-wheel/python-$version/bin/python" --reinstall \
    --python-platform aarch64-manylinux_2_28 --target "$python/lib/python$version/site-packages" \
    "$dist"/tensorferry-*-cp"${version/./}"-*aarch64.whl
  echo "The wheel on Python $version"
  (cd "$(mktemp -d -p "$scratch")" && "${emulator[@]}" "$python/bin/python" "$jobs/job.py" "$model")
done

echo "The C++ tests"
seq 0 3 | GTEST_TOTAL_SHARDS=4 xargs -P "$(nproc)" -I {} env GTEST_SHARD_INDEX={} "${unit_tests[@]}" --gtest_filter="$2"
