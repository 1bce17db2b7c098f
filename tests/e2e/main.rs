//! Tests through the binary, one module per behaviour.

mod hub;
mod llm_rebuilds;
mod llm_refusals;
mod tasks;
mod toolchain;
