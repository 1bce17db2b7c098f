//! Compiles, links and combines bmodels for Sophgo TPUs.
