//! Tests through the binary, one module per behaviour.

mod hub;
mod tasks;
mod toolchain;
