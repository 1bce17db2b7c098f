//! The jobs that call `tpuc-opt`, as data: without the files of the piece that they compile.

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, Job, Staged, Tool};

use crate::deploy::{Deploy, layer_group_config};
use crate::kernels::private_cache;
use crate::paths::file;
use crate::toolchain::toolchain_job;

/// The script through which `tpuc-opt` is called.
const LAUNCHER: &str = include_str!("tpuc-opt.sh");
/// The folder that the launcher makes if the compiler lacks a kernel, with all that another try needs.
pub(super) const RETRY: &str = "retry";
/// The file in [`RETRY`] with the arguments of a kernel that the compiler asked for.
pub(super) const KERNEL_REQUEST: &str = "kernel_request";

/// The job that turns [`file::TOP`] into [`file::LOWERED`].
pub(super) fn lowering(tpu_mlir: &Tool, deploy: &Deploy) -> Result<Job<'static>> {
    let mut job = with_launcher(tpu_mlir)?;
    job.commands.push(tpuc_opt(deploy.lower()));
    job.output(file::LOWERED)?;
    Ok(job)
}

/// The job that turns [`file::LOWERED`] into [`file::BMODEL`].
pub(super) fn from_lowered(
    tpu_mlir: &Tool,
    deploy: &Deploy,
    has_io_config: bool,
) -> Result<Job<'static>> {
    let mut job = with_launcher(tpu_mlir)?;
    job.commands.extend([deploy.assign(has_io_config), deploy.generate()].map(tpuc_opt));
    job.input(file::LAYER_GROUP_CONFIG, Staged::Bytes(layer_group_config().into()))?;
    for name in [RETRY, file::BMODEL, file::OPERATIONS, file::IO_CONFIG] {
        job.optional_outputs.push(TreePath::new(name)?);
    }
    private_cache::set_up(&mut job)?;
    Ok(job)
}

/// The job that turns [`file::TOP`] into [`file::BMODEL`]: `from_lowered`, after lowering.
pub(super) fn from_top(from_lowered: &Job<'static>, deploy: &Deploy) -> Job<'static> {
    let mut job = from_lowered.clone();
    job.commands.insert(0, tpuc_opt(deploy.lower()));
    job
}

/// `from_lowered` for a module with stubs in place of some weights. The bmodel gets no weights, and
/// [`file::PLACED`] says where they belong.
pub(super) fn without_weights(from_lowered: &Job<'static>) -> Result<Job<'static>> {
    let mut job = from_lowered.clone();
    job.input("leave-out-weights", Staged::Script(include_str!("leave-out-weights.sh")))?;
    job.commands.insert(1, Command::new("./leave-out-weights"));
    for name in [file::PLACED, file::PLACED_WEIGHTS] {
        job.optional_outputs.push(TreePath::new(name)?);
    }
    Ok(job)
}

fn with_launcher(tpu_mlir: &Tool) -> Result<Job<'static>> {
    let mut job = toolchain_job(tpu_mlir);
    job.input("tpuc-opt", Staged::Script(LAUNCHER))?;
    Ok(job)
}

fn tpuc_opt(arguments: Vec<String>) -> Command {
    Command::new("./tpuc-opt").args(arguments)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    /// Runs the launcher on a compiler that does `body`.
    fn launch(body: &str) -> ExitStatus {
        let folder = tempfile::tempdir().unwrap();
        let script = LAUNCHER.replace("\"$TPUC_ROOT/bin/tpuc-opt\"", "sh -c \"$BODY\" tpuc-opt");
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, "launcher", "top.mlir"]).env("BODY", body).current_dir(&folder);
        shell.status().unwrap()
    }

    #[test]
    fn the_launcher_ends_as_the_compiler_did() {
        assert_eq!(launch("exit 3").code(), Some(3));
        assert_eq!(launch("kill -KILL $$").signal(), Some(9));
    }
}
