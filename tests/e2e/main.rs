//! Tests through the binary, one module per behaviour.

mod build_file;
mod bundles;
mod cnn_refusals;
mod convert;
mod failures;
mod healing;
mod hub;
mod init;
mod linking;
mod llm_rebuilds;
mod llm_refusals;
mod queries;
mod remote_settings;
mod scheduling;
mod sharing;
mod tasks;
mod toolchain;
