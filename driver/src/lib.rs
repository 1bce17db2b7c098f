//! One run of mlkiln: from a project's plan to delivered folders and their manifests, with its
//! remotes. This crate knows no kind of target and no command line.
//!
//! Open a [`Project`](project::Project) and plan its targets. Then [`build`](build::build) runs and
//! delivers them, or [`survey`](survey::survey) tells what a build would run.

pub mod base;
pub mod budget;
pub mod build;
pub mod delivery;
pub mod execution;
mod git;
pub mod inspection;
pub mod makers;
pub mod needs;
pub mod project;
pub mod request;
pub mod resources;
mod room;
pub mod status;
pub mod survey;
pub mod threads;
