//! Tests through the binary, one module per behaviour.

mod tasks;
mod toolchain;
