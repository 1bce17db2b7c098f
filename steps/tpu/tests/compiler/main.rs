//! This crate against the real compiler, on modules that are small enough to compile in a moment.

#![allow(clippy::unwrap_used)]

mod combine;
mod kernels;
mod keys;
mod modules;
mod proof;
mod rig;
mod steering;
mod weightless;
