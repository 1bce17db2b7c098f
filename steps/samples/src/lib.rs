//! Samples, their labels, and the figures that are measured on them.

mlkiln_logic::include_digests!();
