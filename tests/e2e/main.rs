//! Tests through the binary, one module per behaviour.

#![allow(clippy::unwrap_used)]

mod build_file;
mod bundles;
mod c_checks;
mod c_code;
mod c_models;
mod c_mutations;
mod c_ops;
mod c_rebuilds;
mod c_refusals;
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
mod settled_files;
mod remote_settings;
mod scheduling;
mod sharing;
mod tasks;
mod toolchain;
