#!/bin/sh
# Runs the compiler, and turns the two things that call for another try into a folder `retry`.
[ -e retry ] && exit 0

# The compiler takes options from the file /tmp/debug_cmd, which this flag empties first.
"$TPUC_ROOT/bin/tpuc-opt" "$@" --debug_cmd=
status=$?

if [ -r /tmp/debug_cmd ] && grep -q . /tmp/debug_cmd; then
  mkdir retry && : >retry/debug_cmd
elif [ -e kernel_request ]; then
  mkdir retry && mv kernel_request retry/ || exit
  for lowered in tpu.mlir tpu_weights.npz; do
    [ ! -e $lowered ] || mv $lowered retry/ || exit
  done
elif [ $status -gt 128 ] && [ $status -lt 160 ]; then
  kill -$((status - 128)) $$
else
  exit $status
fi
