#!/usr/bin/env bash
# Installs MinIO and rclone for the tests of buckets into .venv-servers, unless they are there or on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

PATH=$PWD/.venv-servers/bin:$PATH
command -v minio > /dev/null && command -v rclone > /dev/null && exit
scripts/install-conda.sh .venv-servers minio-server rclone
