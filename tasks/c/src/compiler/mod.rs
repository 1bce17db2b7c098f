//! The C compiler: its flags, and what identifies it.
//!
//! The file that `compiler` names says little. It may be a script that calls another, and the same
//! driver runs other commands on another processor. So every build asks the driver what it would
//! run and include, and nothing of that is remembered but the digests of the files.

mod flags;
mod identity;
mod listing;
mod probe;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_codegen::Profile;
use mlkiln_exec::Tool;
use mlkiln_plan::Planner;

pub use self::flags::read_flags;
pub use self::identity::Identity;
use self::probe::{Probe, locate};
use crate::coral;

/// The source of the program around a model. No target's files have this name.
pub const HARNESS: &str = ".harness.c";
/// The executable of the program around a model. No target's files have this name.
pub const PROGRAM: &str = ".program";

/// The compiler of a target that names none.
pub fn default_compiler(profile: Profile) -> &'static str {
    if profile == Profile::Coral { coral::COMPILER } else { "cc" }
}

/// The flags before the user's. None depends on the machine: the host profile picks its vector
/// width when it runs.
pub fn profile_flags(profile: Profile) -> &'static [&'static str] {
    match profile {
        Profile::Portable => &["-std=c99", "-O2", "-fPIC", "-fno-math-errno"],
        Profile::Host => &["-std=c99", "-O3", "-fPIC", "-fno-math-errno", "-fno-trapping-math"],
        Profile::Coral => coral::FLAGS,
    }
}

/// The further flags for compiling and linking the harness.
pub fn program_flags(profile: Profile) -> &'static [&'static str] {
    match profile {
        Profile::Coral => &["-static", "-Wl,--no-warn-rwx-segments"],
        _ => &["-D_POSIX_C_SOURCE=200112L", "-lm"],
    }
}

/// The further flags for the harness around Coral's C on the host.
pub const CORAL_ON_HOST_FLAGS: &[&str] = &["-Wl,--wrap=main", "-lm"];

/// A compiler's driver, with a target's flags.
#[derive(Clone)]
pub struct Compiler {
    driver: PathBuf,
    flags: Vec<String>,
}

impl Compiler {
    /// The program `driver`, with the flags of `profile` and then the user's `flags`.
    pub fn new(driver: PathBuf, profile: Profile, flags: &[String]) -> Self {
        let own = profile_flags(profile).iter().map(|flag| (*flag).to_owned());
        Self { driver, flags: own.chain(flags.iter().cloned()).collect() }
    }

    /// What the compiler runs and reads for `arguments`, where `probe.c` stands for a source that
    /// includes `headers`. Targets that ask the same share one answer.
    pub fn identify(
        &self,
        planner: &Planner,
        arguments: &[&str],
        headers: &[&str],
    ) -> Result<Arc<Identity>> {
        let question = format!("{:?}", (&self.driver, &self.flags, arguments, headers));
        planner.shared(&question, || {
            let probe = Probe::new(planner.store(), &self.driver, &self.flags)?;
            Identity::find(planner, &probe, arguments, headers)
        })
    }

    /// The host's own compiler, for checking C of `profile` that is meant for another machine.
    pub fn of_host(profile: Profile) -> Result<Self> {
        let driver = locate("cc").context(
            "the C compiler `cc` was not found, and the check runs the C on this machine\n\
             on Debian and Ubuntu, run `apt install gcc`; or set `check = false`",
        )?;
        Ok(Self::new(
            driver,
            if profile == Profile::Coral { Profile::Portable } else { profile },
            &[],
        ))
    }

    /// Whether it makes programs for another processor or system than this one.
    pub fn is_cross(&self, planner: &Planner) -> Result<bool> {
        let question = format!("machine of {:?}", (&self.driver, &self.flags));
        let machine = planner.shared(&question, || {
            Probe::new(planner.store(), &self.driver, &self.flags)?.machine()
        })?;
        let is_ours = |machine: &str| {
            machine.starts_with(std::env::consts::ARCH)
                && machine.contains(std::env::consts::OS)
                && !machine.contains("android")
        };
        Ok(!machine.as_deref().is_none_or(is_ours))
    }

    /// The `ar` that belongs to the compiler.
    pub fn archiver(&self, planner: &Planner) -> Result<Arc<Tool>> {
        planner.shared(&format!("ar of {:?}", (&self.driver, &self.flags)), || {
            let probe = Probe::new(planner.store(), &self.driver, &self.flags)?;
            let path = locate(&probe.program_name("ar")?).context(
                "the archiver `ar` was not found\non Debian and Ubuntu, run `apt install binutils`",
            )?;
            Tool::program("ar", &path, planner.files())
        })
    }
}
