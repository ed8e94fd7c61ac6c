#!/bin/sh
# Runs the pack on this machine's card: every part, or one part with arguments of its own.
#
#   run [suite | burn-suite | conformance | benchmark | layers | hit-path] [ARGUMENT]...
pack=$(dirname "$0")
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64"

part=${1:-all}
[ $# -gt 0 ] && shift
case $part in
    # Tests fill the card, so they take turns. The pack has no quantised kernels.
    suite) exec "$pack/gpu" --include-ignored --test-threads=1 --skip recording:: --skip quantised "$@" ;;
    burn-suite) exec "$pack/burn" --include-ignored --test-threads=1 "$@" ;;
    conformance) exec "$pack/tallow-conformance" "$@" ;;
    benchmark) exec "$pack/card" "$@" ;;
    layers) exec "$pack/card" --layers "$@" ;;
    hit-path) exec "$pack/hit_path" --real "$@" ;;
    all)
        status=0
        # The benchmark ends with the layers.
        for part in conformance suite burn-suite benchmark hit-path; do
            printf '\n=== %s\n' "$part"
            "$0" "$part" || status=1
        done
        exit $status
        ;;
    *)
        echo "usage: $0 [suite | burn-suite | conformance | benchmark | layers | hit-path] [ARGUMENT]..." >&2
        exit 2
        ;;
esac
