//! Joins bmodels into one.

mlkiln_logic::include_digests!();
