#!/usr/bin/env bash
# Converts a real model to MaxText and back, and shows that it is unchanged.
set -euo pipefail
cd "$(dirname "$0")/.."

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

model=$(scripts/download-model.sh)
out=build/demo
rm -rf "$out"
mkdir -p "$out"
show build/tensorferry convert "$model" "$out/maxtext"
show build/tensorferry inspect "$out/maxtext"
show build/tensorferry convert "$out/maxtext" "$out/huggingface"
show build/tensorferry diff "$model" "$out/huggingface"
