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

/// Calls `run` on a thread whose children can read only the system's folders and their tools, and
/// write only to the workspace. Landlock binds one thread, so the rest of mlkiln stays free.
pub(crate) fn confine(
    workspace: &Workspace,
    uses_tmp: bool,
    run: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let tools = workspace.tools.values().flat_map(|root| reach_of(root));
    let readable: Vec<_> = SYSTEM.map(PathBuf::from).into_iter().chain(tools).collect();
    let tmp = uses_tmp.then_some("/tmp".as_ref());
    let writable = [workspace.root.as_path(), "/dev".as_ref()].into_iter().chain(tmp);
    let confined = || {
        let status = Ruleset::default()
            .handle_access(AccessFs::from_all(VERSION))?
            .create()?
            .add_rules(path_beneath_rules(&readable, AccessFs::from_read(VERSION)))?
            .add_rules(path_beneath_rules(writable, AccessFs::from_all(VERSION)))?
            .restrict_self()?;
        anyhow::ensure!(status.ruleset == RulesetStatus::FullyEnforced, "Landlock is not enforced");
        run()
    };
    let joined = std::thread::scope(|scope| scope.spawn(confined).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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
