#!/bin/sh
# The real nvcc, except for candle's quantised and mixture-of-experts kernels, which take many
# minutes to compile and which nothing in the pack calls. Their objects and PTX are left empty, so
# a program that did call one would fail to link or to load it.
mode= output= directory= previous=
for argument; do
    case $previous in
        -o) output=$argument ;;
        --output-directory) directory=$argument ;;
    esac
    case $argument in
        -c | --lib) mode=$argument ;;
        */quantized.cu) mode=quantized ;;
    esac
    previous=$argument
done
case $mode in
    -c) : >"$output" ;;
    --lib) printf '!<arch>\n' >"$output" ;;
    quantized) : >"$directory/quantized.ptx" ;;
    *) exec "$(dirname "$0")/../wheels/nvidia/cu13/bin/nvcc" "$@" ;;
esac
