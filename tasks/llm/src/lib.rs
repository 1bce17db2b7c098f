//! The llm kind of mlkiln: a checkpoint as MLIR, piece by piece.
