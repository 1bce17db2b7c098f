//! Runs pip, so that the user's own index, proxy and certificate settings apply.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use mlkiln_exec::Meter;

use crate::glibc::require_glibc;
use crate::package::Package;

/// How many lines of a failed command's output are shown.
const TAIL: usize = 12;

/// Downloads one wheel into the empty folder `scratch`, and returns its path.
pub(crate) fn download(package: &Package, version: &str, scratch: &Path) -> Result<PathBuf> {
    let name = package.name;
    require_glibc(name, package.glibc)?;
    let fallback = format!(
        "to install without pip or a network, get the wheel of {name} {version} elsewhere and run \
         `mlkiln toolchain install --from WHEEL`"
    );
    let Some(mut pip) = find() else {
        bail!(
            "pip is needed to download {name}, and was not found; on Debian and Ubuntu, run \
             `apt install python3-pip`\n{fallback}"
        );
    };
    let wheels = scratch.join("wheels");
    let temp = scratch.join("temp");
    fs::create_dir_all(&temp)?;
    pip.args(["download", "--no-deps", "--only-binary=:all:", "--python-version", package.python])
        .args(QUIET)
        .arg("--dest")
        .arg(&wheels)
        .arg(format!("{name}=={version}"))
        .env("TMPDIR", &temp);
    let size = package.release(version).map(|release| release.size);
    let megabytes = size.map(|size| format!(" ({} MB)", size.div_ceil(1_000_000)));
    let label = format!("{name} {version}");
    mlkiln_exec::status("Downloading", format_args!("{label}{}", megabytes.unwrap_or_default()));
    let meter = Meter::new(&label, size);
    let shown = AtomicU64::new(0);
    let tick = || {
        let done = largest_file(&temp);
        meter.advance(done.saturating_sub(shown.fetch_max(done, Ordering::Relaxed)));
    };
    if let Err(error) = run(&mut pip, &scratch.join("pip.log"), &tick) {
        mlkiln_exec::check_interrupt()?;
        bail!("pip could not download {name} {version}: {error:#}\n{fallback}");
    }
    let wheel = fs::read_dir(&wheels)?.next().context("pip downloaded nothing")?;
    Ok(wheel?.path())
}

/// Installs exactly `requirements` for `python`: into its environment, or into the folder `target`.
pub(crate) fn install(
    python: &Path,
    requirements: &str,
    target: Option<&Path>,
    scratch: &Path,
) -> Result<()> {
    let list = scratch.join("requirements.txt");
    let temp = scratch.join("temp");
    fs::write(&list, requirements)?;
    fs::create_dir_all(&temp)?;
    let mut pip = Command::new(python);
    pip.args(["-I", "-m", "pip", "install", "--no-deps", "--no-user", "--no-warn-script-location"]);
    // Nothing is compiled on the user's machine.
    pip.arg("--only-binary=:all:");
    pip.args(QUIET).arg("--requirement").arg(list).env("TMPDIR", temp);
    if let Some(target) = target {
        pip.arg("--target").arg(target);
    }
    run(&mut pip, &scratch.join("pip.log"), &|| {}).context("pip failed")
}

/// The flags that keep pip from asking or drawing anything.
const QUIET: [&str; 3] = ["--no-input", "--disable-pip-version-check", "--progress-bar=off"];

/// The first way of starting pip that works on this machine.
fn find() -> Option<Command> {
    let ways: [(&str, &[&str]); 4] =
        [("python3", &["-m", "pip"]), ("pip3", &[]), ("pip", &[]), ("python", &["-m", "pip"])];
    ways.into_iter().find_map(|(program, args)| {
        let program = mlkiln_exec::find_program(program)?;
        let command = || {
            let mut command = Command::new(&program);
            command.args(args);
            command
        };
        let works = command().arg("--version").stdin(Stdio::null()).output().ok()?.status.success();
        works.then(command)
    })
}

/// Runs `command` with its output in `log`, calling `tick` now and then. A failure shows the end
/// of the log.
pub(crate) fn run(command: &mut Command, log: &Path, tick: &(dyn Fn() + Sync)) -> Result<()> {
    let output = fs::File::create(log)?.into_file();
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    let (finished, waiting) = std::sync::mpsc::channel::<()>();
    let (ending, _) = std::thread::scope(|scope| {
        scope.spawn(move || {
            let pause = std::time::Duration::from_millis(250);
            while waiting.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                tick();
            }
        });
        let _finished = finished;
        mlkiln_exec::spawn(command)?.wait(None)
    })?;
    let text = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    let lines: Vec<_> = text.lines().collect();
    let tail = lines[lines.len().saturating_sub(TAIL)..].join("\n  ");
    ensure!(ending.is_success(), "it {ending}:\n  {tail}");
    Ok(())
}

/// The size of the largest file below `dir`, which is how far a download has come.
fn largest_file(dir: &Path) -> u64 {
    let files = walkdir::WalkDir::new(dir).into_iter().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len())).max().unwrap_or(0)
}
