#!/bin/sh
# Rewrites the image's pins from pyproject.toml. Needs uv. Pass --upgrade to move to the newest releases.
set -eu
cd "$(dirname "$0")"

pin() {
  uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate "$@"
}

pin "$@" ../../pyproject.toml -o runtime.txt
# Only what the extra adds, at versions that agree with runtime.txt.
pin "$@" ../../pyproject.toml -o otel.txt --extra otel --constraints runtime.txt \
  $(sed -n 's/==.*//; /^[a-z]/s/^/--no-emit-package=/p' runtime.txt)
sed -n 's/^requires = \["\(.*\)"\]$/\1/p' ../../pyproject.toml | pin "$@" - -o build.txt
