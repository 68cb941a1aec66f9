#!/usr/bin/env bash
# Downloads the model of the demo and the tests (270 MB) unless it is there, and prints its folder.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/certificates.sh

model=HuggingFaceTB/SmolLM2-135M-Instruct
folder=build/models/${model#*/}
mkdir -p "$folder"
for file in config.json generation_config.json merges.txt model.safetensors special_tokens_map.json \
  tokenizer.json tokenizer_config.json vocab.json; do
  [[ -f $folder/$file ]] && continue
  echo "Downloading $model/$file" >&2
  partial=$folder.$$.partial
  curl --fail --location --retry 3 --no-progress-meter --output "$partial" \
    "${HF_ENDPOINT:-https://huggingface.co}/$model/resolve/main/$file"
  mv "$partial" "$folder/$file"
done
echo "$folder"
