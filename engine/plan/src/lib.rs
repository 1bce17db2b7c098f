//! Reads Build.toml and turns its targets into a graph.
//!
//! A [`Kind`] declares its keys as a table. That one table checks and normalises a target's
//! [`Settings`], suggests corrections, and yields the JSON Schema. What is wrong with the file is a
//! [`Problem`] that points at its line.

mod build_file;
pub mod commands;
mod document;
mod duration;
mod expand;
pub mod figures;
mod include;
mod kind;
mod late;
mod lock;
mod looking;
pub mod manifest;
mod matrix;
mod names;
mod order;
mod overrides;
mod parse;
mod paths;
mod place;
mod planned;
mod planner;
mod problem;
mod provenance;
mod rooting;
mod schema;
mod select;
mod setting;
mod settings;
mod span;
mod target;
mod target_plan;
mod value;

pub use build_file::{BuildFile, Grammar, Section};
pub use document::FILE_NAME;
pub use duration::parse_duration;
pub use kind::Kind;
pub use lock::{Lock, LockMode};
pub use looking::{NotDownloaded, is_only_looking, only_look};
pub use names::{WILDCARDS, is_named_by};
pub use place::{BOOKKEEPING, GITIGNORE, MANIFEST, OUT, Place};
pub use planned::{PASSED_VARIABLE, PROVENANCE, Planned};
pub use planner::Planner;
pub use problem::{Problem, Problems, nearest};
pub use provenance::{Ingredients, VisitsByTarget, by_target};
pub use rooting::{HUB_PREFIXES, is_on_hub, strip_hub_prefix};
pub use rooting::{from_root, program_from_root};
pub use schema::json_schema;
pub use setting::{Fallback, Setting, Type};
pub use settings::Settings;
pub use target::Target;
pub use target_plan::TargetPlan;
