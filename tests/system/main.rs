//! Tests that need root or Debian's programs, which `tools/install-test-tools` installs.

#![allow(clippy::unwrap_used)]

mod browser;
mod compiler_options;
mod containers;
mod descriptions;
mod disk;
mod sandbox;
mod users;
