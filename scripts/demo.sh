#!/usr/bin/env bash
# Converts a real model to MaxText and back, shows that it is unchanged, and lets it answer a question.
set -euo pipefail
cd "$(dirname "$0")/.."

show() {
  printf '\n$%s\n' "$(printf ' %q' "$@")"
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
show build/tensorferry verify "$out/maxtext" --against "$model"
question=$'<|im_start|>user\nWhat is a ferry?<|im_end|>\n<|im_start|>assistant\n'
PYTHONPATH=build/python show .venv-demo/bin/python -m tensorferry generate "$out/maxtext" --prompt "$question"
