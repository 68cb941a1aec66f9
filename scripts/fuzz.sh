#!/usr/bin/env bash
# fuzz.sh SECONDS [TARGET...]: runs each target, by default all, for that long. Findings go to build-asan/findings.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=$1
shift

(($#)) || set -- $(ls tests/fuzz/corpus)
mkdir -p build-asan/findings
for target; do mkdir -p "build-asan/corpus/$target"; done
printf '%s\n' "$@" | xargs -P "$(nproc)" -I {} env FUZZ_TARGET={} setarch --addr-no-randomize build-asan/fuzz \
  -max_total_time="$seconds" -timeout=10 -rss_limit_mb=2048 -verbosity=0 -print_final_stats=1 \
  -artifact_prefix=build-asan/findings/{}- build-asan/corpus/{} tests/fuzz/corpus/{}
