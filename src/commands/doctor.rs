//! `mlkiln doctor`: checks all that a build relies on, and says how to mend it.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use mlkiln_cache::{Size, free_space};
use mlkiln_driver::resources::available_memory;
use mlkiln_exec::find_program;
use mlkiln_plan::{BuildFile, Lock, LockMode};
use mlkiln_toolchain::{COMPILERS_GLIBC, Installs, host, require_glibc};
use serde::Serialize;
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::exit::{FAILED, Shown};
use crate::project::{self, open_store};

/// Less free space than this is warned of. The toolchain and one small model take about as much.
const LOW_DISK: u64 = 3_000_000_000;
/// Less memory than this is warned of. Compiling a small model's embedding takes about as much.
const LOW_MEMORY: u64 = 1_000_000_000;

#[derive(Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// Only some builds are affected.
    Warning,
    Error,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Verdict,
    detail: String,
}

impl Check {
    /// A check that is of this `severity` if it fails.
    fn new(name: &'static str, severity: Verdict, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self { name, status: Verdict::Ok, detail },
            Err(error) => Self { name, status: severity, detail: format!("{error:#}") },
        }
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let file = project::load_if_any(global);
    let mut checks = vec![
        Check::new("platform", Verdict::Error, platform()),
        Check::new("host tools", Verdict::Error, host_tools()),
        Check::new("pip", Verdict::Warning, pip()),
        Check::new(
            "sandbox",
            Verdict::Warning,
            mlkiln_exec::sandbox_available().map(|()| "Landlock is available".into()),
        ),
        Check::new("memory", Verdict::Warning, memory()),
        Check::new("cache", Verdict::Error, cache()),
        Check::new("disk", Verdict::Warning, disk()),
        Check::new("toolchains", Verdict::Warning, toolchains()),
        Check::new("project", Verdict::Error, describe_project(file.as_ref())),
    ];
    let servers = remotes(global, file.and_then(Result::ok)).unwrap_or_default();
    checks.extend(servers.into_iter().map(|server| Check::new("remote", Verdict::Error, server)));
    let ok = checks.iter().all(|check| check.status != Verdict::Error);
    if arguments.json {
        answer_json(&json!({"ok": ok, "checks": checks}))?;
    } else {
        for Check { name, status, detail } in &checks {
            let status = ["ok", "warning", "error"][*status as usize];
            answer(format_args!(
                "{status:>7}  {name:<12} {}",
                detail.replace('\n', &format!("\n{:22}", ""))
            ));
        }
    }
    ensure!(ok, Shown(FAILED));
    Ok(())
}

fn platform() -> Result<String> {
    let system = std::env::consts::OS;
    let processor = std::env::consts::ARCH;
    ensure!(
        processor == "x86_64",
        "Sophgo's compiler runs only on x86-64, and this is {processor}"
    );
    require_glibc("Sophgo's compiler", COMPILERS_GLIBC)?;
    let processors = count(std::thread::available_parallelism()?.get(), "processor");
    Ok(format!("{system} on {processor}, {processors}, mlkiln {}", env!("CARGO_PKG_VERSION")))
}

fn host_tools() -> Result<String> {
    let found = host::require(&["make", "cc", "c++"], "build attention kernels and generated C")?;
    Ok(found.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", "))
}

fn pip() -> Result<String> {
    let version = |python| {
        let output = Command::new(python)
            .args(["-m", "pip", "--version"])
            .stdin(Stdio::null())
            .output()
            .ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let found = ["python3", "python"].into_iter().filter_map(find_program).find_map(version);
    found.context("toolchains are fetched with pip: install python3-pip, or use `mlkiln toolchain install --from WHEEL`")
}

fn memory() -> Result<String> {
    let available = Size(available_memory());
    ensure!(available.0 >= LOW_MEMORY, "only {available} is available; the compiler may be killed");
    Ok(format!("{available} available"))
}

fn cache() -> Result<String> {
    let store = open_store()?;
    drop(store.try_lock(mlkiln_cache::CacheKey::of("doctor", &()))?);
    Ok(format!("{}, {} used", store.folder().display(), Size(store.usage().bytes)))
}

fn disk() -> Result<String> {
    let mut lines = Vec::new();
    for (what, folder) in [
        ("the cache", mlkiln_cache::user_dir("MLKILN_CACHE_DIR", "cache")?),
        ("toolchains", Installs::from_env()?.dir().to_owned()),
    ] {
        let Some(free) = free_space(&folder).map(Size) else { continue };
        ensure!(
            free.0 >= LOW_DISK,
            "only {free} is free for {what} in {}; try `mlkiln cache gc --max-size SIZE`",
            folder.display()
        );
        lines.push(format!("{free} free for {what}"));
    }
    Ok(lines.join(", "))
}

fn toolchains() -> Result<String> {
    let mut names = Vec::new();
    for install in Installs::from_env()?.list()? {
        let name = format!("{} {}", install.origin.name, install.origin.version);
        if let Some(damage) = install.damage {
            bail!("{name} was altered ({damage}); the next build that needs it installs it again");
        }
        names.push(name);
    }
    Ok(if names.is_empty() {
        "none yet; a build installs what it needs".to_owned()
    } else {
        names.join(", ")
    })
}

/// What came of trying each server. Outside a project, only flags and variables name any.
fn remotes(global: &Global, file: Option<BuildFile>) -> Result<Vec<Result<String>>> {
    let file = file.map_or_else(project::blank, Ok)?;
    Ok(mlkiln_remote::Remotes::check(&file, &global.remote.choices(), &open_store()?))
}

fn describe_project(file: Option<&Result<BuildFile>>) -> Result<String> {
    match file {
        None => Ok("no Build.toml here".to_owned()),
        Some(Err(error)) => bail!("{error:#}"),
        Some(Ok(file)) => {
            Lock::load(file.root(), LockMode::Locked)?;
            Ok(format!("{} in {}", count(file.targets().len(), "target"), file.root().display()))
        }
    }
}
