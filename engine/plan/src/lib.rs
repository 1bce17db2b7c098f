//! Reads Build.toml and turns its targets into a graph.
//!
//! A [`Kind`] declares its keys as a table. That one table checks and normalises a target's
//! [`Settings`], suggests corrections, and yields the JSON Schema. What is wrong with the file is a
//! [`Problem`] that points at its line, and is found before any node runs.

mod build_file;
pub mod commands;
mod document;
mod kind;
mod lock;
mod matrix;
mod order;
mod overrides;
mod planner;
mod problem;
mod schema;
mod select;
mod setting;
mod settings;
mod value;

pub use build_file::{BuildFile, FILE_NAME, Grammar, Section, Target};
pub use kind::{Kind, MANIFEST, Planned};
pub use lock::{Lock, LockMode};
pub use planner::{OUT, Planner, TargetPlan};
pub use problem::{Problem, Problems, nearest};
pub use schema::json_schema;
pub use setting::{Fallback, Setting, Type, parse_duration};
pub use settings::Settings;
