#!/usr/bin/env bash
# fuzz.sh SECONDS [TARGET...]: runs each target, by default all, for that long. Findings go to build-asan/findings.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1
shift

(($#)) || set -- $(ls tests/fuzz/corpus)
mkdir -p build-asan/findings
# The libraries under the parsers are not instrumented, so the fuzzer is told the words that the source looks for.
grep -rhoE '"[[:alnum:]_.<>|-]{3,32}"' src | sort -u > build-asan/words.dict

fuzz() {
  local log=build-asan/findings/$1.log
  mkdir -p "build-asan/corpus/$1"
  FUZZ_TARGET=$1 setarch --addr-no-randomize build-asan/fuzz -max_total_time="$seconds" -timeout=10 \
    -dict=build-asan/words.dict -artifact_prefix="build-asan/findings/$1-" {build-asan,tests/fuzz}/corpus/"$1" &> "$log"
  if grep --with-filename DONE "$log"; then return; fi
  tail --verbose --lines=60 "$log"
  return 1
}
export -f fuzz
export seconds
printf '%s\n' "$@" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$0"'
