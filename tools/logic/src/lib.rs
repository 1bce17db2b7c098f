//! Digests of the source code that can change a node's output, so that nobody has to remember to
//! raise a version.
//!
//! A crate whose code shapes outputs has a `logic.toml`, and a build script that calls
//! `mlkiln_logic::build::write_digests`. Each digest becomes a constant in the module that
//! [`include_digests!`] declares.
//!
//! ```toml
//! [digest.PACKER]
//! about = "Packs weights as the compiler lays them out."
//! without = ["src/verify"]                  # all of src/ but this and the exempt files
//! uses = ["mlkiln_bmodel::logic::BMODEL"]   # digests of our other crates that it calls
//! crates = ["zlib-rs"]                      # indirect dependencies that shape its output
//!
//! [exempt]
//! "src/keys.rs" = "Lists the settings. Their values enter the keys."
//! ```
//!
//! A digest covers the tokens of its Rust files, without comments and tests; the bytes of its other
//! files; and the locked version of each outside crate that those tokens name. A new file belongs to
//! every digest until it is taken out, and a file that no digest covers fails the build unless it
//! is exempt. No path outside the crate enters, so a checkout and a package give equal digests.

#[cfg(feature = "build")]
pub mod build;

use serde::Serialize;

/// The identity of the code that does one kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Logic {
    /// The digest of the code in the crate that declares this constant.
    pub own: [u8; 32],
    /// The logic of the other crates that this code calls.
    pub uses: &'static [Logic],
}

/// Declares `pub mod logic`, with a constant for each digest in the crate's `logic.toml`.
#[macro_export]
macro_rules! include_digests {
    () => {
        /// Digests of this crate's source code, as `logic.toml` describes them.
        pub mod logic {
            include!(concat!(env!("OUT_DIR"), "/logic.rs"));
        }
    };
}
