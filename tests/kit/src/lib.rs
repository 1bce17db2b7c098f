//! Fixtures for the tests and benchmarks of mlkiln.

pub mod checkpoint;
