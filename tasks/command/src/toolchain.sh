#!/bin/sh
# Starts the program of tpu_mlir that this file is named after, in the toolchain's environment.
set -e
name=${0##*/}
root=$MLKILN_TOOL_TPUC_ROOT
export TPUC_ROOT="$root" LD_LIBRARY_PATH="$MLKILN_TOOL_LD_LIBRARY_PATH"
export PPL_PROJECT_ROOT="$MLKILN_TOOL_PPL_PROJECT_ROOT" PPL_RUNTIME_PATH="$MLKILN_TOOL_PPL_RUNTIME_PATH"
export PPL_CACHE_PATH="$TMPDIR/kernels" CACHE_ITEMS=4294967295
export PATH="$MLKILN_TOOL_PATH:${MLKILN_TOOL_CMAKE:+$MLKILN_TOOL_CMAKE:}$PATH"
case $name in *.py) ;; *) exec "$root/bin/$name" "$@" ;; esac

# To emulate a chip, the scripts replace libraries in the install. So they get a view of it.
view=$(mktemp -d)
export TPUC_ROOT="$view/tpu_mlir"
mkdir -p "$TPUC_ROOT/lib"
ln -s "$root"/lib/* "$TPUC_ROOT/lib/"
for entry in "$root"/*; do
  case ${entry##*/} in lib | __init__.py) ;; *) ln -s "$entry" "$TPUC_ROOT/" ;; esac
done
: >"$TPUC_ROOT/__init__.py"
export LD_LIBRARY_PATH="$TPUC_ROOT/lib:$TPUC_ROOT/lib/capi:$TPUC_ROOT/lib/third_party"
export PYTHONPATH="$view:$TPUC_ROOT/python" PYTHONDONTWRITEBYTECODE=1
export PATH="$TPUC_ROOT/python/tools:$MLKILN_TOOL_PYTHON:$PATH"
exec python "$TPUC_ROOT/python/tools/$name" "$@"
