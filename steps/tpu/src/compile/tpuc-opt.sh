#!/bin/sh
# Runs the compiler, and turns its request for a kernel into a folder `retry`.
[ -e retry ] && exit 0

"$TPUC_ROOT/bin/tpuc-opt" "$@"
status=$?

if [ -e kernel_request ]; then
  mkdir retry && mv kernel_request retry/ || exit
  for lowered in tpu.mlir tpu_weights.npz; do
    [ ! -e $lowered ] || mv $lowered retry/ || exit
  done
elif [ $status -gt 128 ] && [ $status -lt 160 ]; then
  kill -$((status - 128)) $$
else
  exit $status
fi
