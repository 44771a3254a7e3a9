#!/bin/sh
# Stands in for a C compiler and an archiver where nothing is linked. It writes each output as an empty file.
while [ $# -gt 0 ]; do
    case $1 in
        -o) : >"$2" ;;
        *.a) : >"$1" ;;
    esac
    shift
done
