//! The version of the machine's C library, which published programs need to be new enough.

use std::ffi::CStr;

use anyhow::{Result, ensure};

/// The glibc that Sophgo's compiler needs.
pub const COMPILERS_GLIBC: [u32; 2] = [2, 34];

/// Fails if the machine's glibc is older than `needed`, which the tool called `name` needs.
pub fn require_glibc(name: &str, needed: [u32; 2]) -> Result<()> {
    // SAFETY: the function returns a constant string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    compare(name, needed, &version.to_string_lossy())
}

fn compare(name: &str, needed @ [major, minor]: [u32; 2], version: &str) -> Result<()> {
    let found: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    ensure!(
        found[..] >= needed[..],
        "{name} needs glibc {major}.{minor} or later, and this machine has {version}; nothing was \
         downloaded\nbuild on Ubuntu 22.04, Debian 12, RHEL 9 or later, or in a container of one"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        for old in ["2.31", "2.9"] {
            let error = compare("tpu_mlir", COMPILERS_GLIBC, old).unwrap_err().to_string();
            assert!(error.contains("needs glibc 2.34") && error.contains(old), "{error}");
        }
        assert!(["2.34", "2.39.9000", "3.0"].iter().all(|new| compare("t", [2, 34], new).is_ok()));
    }
}
