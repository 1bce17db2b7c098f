//! Tests that need root or Debian's programs, which `tools/install-test-tools` installs.

mod browser;
mod descriptions;
mod disk;
mod sandbox;
mod users;
