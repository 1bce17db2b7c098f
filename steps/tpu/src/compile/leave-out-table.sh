#!/bin/sh
# Edits the module after its addresses are assigned, so that code is generated without a table.
# The operations get a buffer of the table's type at the table's address. The table shrinks to the
# stub that the weights' file really holds, and the section of weights shrinks with it.
[ -e retry ] && exit 0
set -e
read -r real stub left_out <table

# A dynamic net and a layer group both treat a buffer otherwise than a weight.
weight="^ *\(%[0-9]*\) = \(\"top.Weight\".* -> tensor<\)${real}x\(.*\)"
value=$(sed -n -e '/TPU_DYNAMIC/q' -e "s/$weight/\1/p" final.mlir)
if [ -z "$value" ] || grep -qF "\"tpu.Load\"($value)" final.mlir; then
  echo "mlkiln: this table cannot be left out"
  exit 1
fi

buffer='"tpu.Buffer"() {buffer_type = #tpu<buffer_type GMEM>} : () -> tensor<'
size=$(sed -n 's/.*module\.coeff_size = \([0-9]*\) .*/\1/p' final.mlir)
sed -e "s/module\.coeff_size = $size /module.coeff_size = $((size - left_out)) /" \
  -e "s/$weight/%stub = \2${stub}x\3 \1 = $buffer${real}x\3/" final.mlir >edited.mlir
mv edited.mlir final.mlir
