//! Chooses a matrix's codes, scales and zeros from the inputs that it sees.

mlkiln_logic::include_digests!();
