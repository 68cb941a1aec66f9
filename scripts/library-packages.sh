#!/usr/bin/env bash
# Prints Debian's names for the libraries that the build requires.
sed -n 's/^require_package(\([^ ]*\) .*/\1/p' "$(dirname "$0")/../cmake/dependencies.cmake"
