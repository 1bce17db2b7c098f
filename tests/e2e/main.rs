//! Tests through the binary, one module per behaviour.

#![allow(clippy::unwrap_used)]

mod build_file;
mod bundles;
mod c_checks;
mod c_code;
mod c_compilers;
mod c_models;
mod c_mutations;
mod c_ops;
mod c_rebuilds;
mod c_refusals;
mod cleaning;
mod cnn_refusals;
mod convert;
mod delivery;
mod failures;
mod healing;
mod histories;
mod hub;
mod init;
mod input_paths;
mod interface;
mod large_projects;
mod layers;
mod linking;
mod llm_rebuilds;
mod llm_refusals;
mod output;
mod planning_effects;
mod queries;
mod released;
mod remembered_digests;
mod remote_settings;
mod scheduling;
mod settled_files;
mod sharing;
mod tasks;
mod toolchain;
