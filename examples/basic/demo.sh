#!/bin/sh
# Two laps of two shards and a merge, in a scratch copy of this folder.
# Usage: demo.sh [REPORT]
set -eu

report=${1:-build/demo.html}
mkdir -p "$(dirname "$report")"
report=$(cd "$(dirname "$report")" && pwd)/$(basename "$report")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
example=$(dirname "$0")
cp -R "$example/pyproject.toml" "$example/tests" "$scratch"
cd "$scratch"

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

lap() {
    printf '\n######## %s\n' "$1"
    show pytest -q --shard 1/2
    show pytest -q --shard 2/2
    show gpushard merge --update-timings
}

lap "Lap 1: no timings yet, so the shards can only count tests"
show gpushard plan --num-shards 2
lap "Lap 2: planned on the timings of lap 1"
show gpushard merge --html "$report"
printf '\nOpen the report: %s\n' "$report"
