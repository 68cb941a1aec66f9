#!/usr/bin/env bash
# job.sh MODEL PROGRAM...: does the main job in the working folder, with the program that those words start.
set -euxo pipefail
model=$1
shift

"$@" convert "$model" maxtext
"$@" check maxtext
"$@" convert maxtext compressed --to orbax --compress planes
"$@" convert compressed back
"$@" diff "$model" back
