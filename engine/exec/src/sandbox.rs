//! Landlock, to catch undeclared inputs. It is a check for honest mistakes, not a security boundary.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, path_beneath_rules,
};

use crate::Workspace;

const SYSTEM: [&str; 9] =
    ["/bin", "/etc", "/lib", "/lib32", "/lib64", "/proc", "/sbin", "/sys", "/usr"];

/// The second version is the first that lets a job move files between its own folders.
const VERSION: ABI = ABI::V2;

/// Fails, saying why, if this kernel cannot confine jobs.
pub fn sandbox_available() -> Result<()> {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let created = strict.handle_access(AccessFs::from_all(VERSION)).and_then(Ruleset::create);
    created.map(drop).context("this kernel has no Landlock (Linux 5.19 or later, with it enabled)")
}

/// Lets a job read only the system's folders and its tools, and write only to its workspace.
#[derive(Clone)]
pub(crate) struct Sandbox {
    readable: Vec<PathBuf>,
    writable: Vec<PathBuf>,
}

impl Sandbox {
    pub(crate) fn around(workspace: &Workspace, uses_tmp: bool) -> Self {
        let tools = workspace.tools.values().flat_map(|root| reach_of(root));
        let tmp = uses_tmp.then(|| "/tmp".into());
        Self {
            readable: SYSTEM.map(PathBuf::from).into_iter().chain(tools).collect(),
            writable: [workspace.root.clone(), "/dev".into()].into_iter().chain(tmp).collect(),
        }
    }

    /// Binds this thread and its children for good. The rest of mlkiln stays free.
    pub(crate) fn confine_this_thread(&self) -> Result<()> {
        let status = Ruleset::default()
            .handle_access(AccessFs::from_all(VERSION))?
            .create()?
            .add_rules(path_beneath_rules(&self.readable, AccessFs::from_read(VERSION)))?
            .add_rules(path_beneath_rules(&self.writable, AccessFs::from_all(VERSION)))?
            .restrict_self()?;
        anyhow::ensure!(status.ruleset == RulesetStatus::FullyEnforced, "Landlock is not enforced");
        Ok(())
    }
}

/// A tool's root, and for an interpreter's sake the `lib` beside its `bin`, also behind a link.
fn reach_of(root: &Path) -> Vec<PathBuf> {
    let programs = [root.to_owned(), root.join("bin/python")];
    let real = programs.iter().filter_map(|program| program.canonicalize().ok());
    let beside = |program: PathBuf| {
        let prefix = program.parent().filter(|bin| bin.ends_with("bin")).and_then(Path::parent);
        let shared = ["lib", "libexec", "share", "pyvenv.cfg"].map(|name| Some(prefix?.join(name)));
        shared.into_iter().flatten().chain([program])
    };
    real.chain([root.to_owned()]).flat_map(beside).collect()
}
