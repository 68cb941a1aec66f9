#!/usr/bin/env bash
# Installs MinIO and rclone for the tests of buckets into .venv-servers, unless they are there or on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

PATH=$PWD/.venv-servers/bin:$PATH
command -v minio > /dev/null && command -v rclone > /dev/null && exit

for installer in micromamba mamba conda; do
  command -v "$installer" > /dev/null || continue
  echo "Installing MinIO and rclone"
  exec "$installer" create --yes --quiet --prefix "$PWD/.venv-servers" --override-channels --channel conda-forge \
    minio-server rclone
done
echo "The tests need minio and rclone. Put them on the PATH, or install micromamba, which can fetch them." >&2
exit 1
