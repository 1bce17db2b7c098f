//! Runs a piece's MLIR on the host, in float32.

mlkiln_logic::include_digests!();
