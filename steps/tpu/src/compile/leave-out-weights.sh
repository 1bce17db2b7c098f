#!/bin/sh
# Edits the module after its addresses are assigned, so that code is generated without the section of
# weights: the compiler writes none if its size is zero. What says where each weight lies is kept.
[ -e retry ] && exit 0
set -e

cp final.mlir placed.mlir
cp "$(sed -n 's/.*module\.weight_file = "\([^"]*\)".*/\1/p' final.mlir)" placed.npz
sed 's/module\.coeff_size = [0-9]* /module.coeff_size = 0 /' placed.mlir >final.mlir
