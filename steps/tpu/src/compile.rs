//! One run of the real compiler on one module: three `tpuc-opt` calls, as plain jobs.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use mlkiln_cache::{Store, TreePath};
use mlkiln_exec::{Command, Job, Staged, Text, Tool, Workspace};
use mlkiln_graph::{Estimate, Run};

use crate::compiler::Compiler;
use crate::deploy::{Deploy, file, layer_group_config};
use crate::kernels::{Request, check_nothing_was_dropped};
use crate::module::Module;
use crate::npz::write_npz;
use crate::tensor::Tensor;

/// The launcher's folder for all that another try needs.
const RETRY: &str = "retry";
/// How often a compile is repeated because some other process wrote `/tmp/debug_cmd` meanwhile.
const MAX_DISTURBANCES: u32 = 3;

/// All that decides what the compiler makes.
pub(crate) struct Unit {
    pub module: Module,
    pub tensors: Vec<Tensor>,
    pub deploy: Deploy,
    /// The addresses that inputs and outputs must have.
    pub io_config: Option<String>,
}

/// What compiling weights of so many elements takes, as measured from 3 to 100 million.
pub(crate) fn estimate(elements: u64) -> Estimate {
    Estimate {
        seconds: 0.2 + elements as f32 * 5e-8,
        memory: (100 << 20) + 16 * elements,
        disk: (20 << 20) + 12 * elements,
    }
}

/// A job without commands, in the environment that the toolchain's programs need.
pub fn toolchain_job<'a>(tpu_mlir: &Tool) -> Job<'a> {
    let mut job =
        Job { tools: vec![tpu_mlir.clone()], shell_safe: true, uses_tmp: true, ..Job::default() };
    for &(name, folders) in mlkiln_toolchain::TPU_MLIR_ENV {
        let folders = folders.iter().map(|folder| tpu_mlir.path(folder));
        match name {
            "PATH" => job.path.extend(folders),
            _ => _ = job.env.insert(name.to_owned(), Text::search_path(folders)),
        }
    }
    // Pieces run side by side, and OpenMP's waiting threads would only take their time.
    job.env.insert("OMP_NUM_THREADS".into(), "1".into());
    // The compiler copies its weights many times. Huge pages save it a third of its time.
    job.env.insert("GLIBC_TUNABLES".into(), "glibc.malloc.hugetlb=1".into());
    job
}

/// An executable file with this text.
pub(crate) fn script(text: &'static str) -> Staged<'static> {
    Staged::Generated(std::sync::Arc::new(|file: &mut File| {
        file.write_all(text.as_bytes())?;
        Ok(file.set_permissions(Permissions::from_mode(0o755))?)
    }))
}

impl Compiler {
    /// Compiles `unit` to [`file::BMODEL`] in the workspace that is returned.
    pub(crate) fn run(&self, run: &mut Run, unit: &Unit) -> Result<Workspace> {
        let Unit { deploy, io_config, .. } = unit;
        let store = run.store().clone();
        let (mut lowered, mut disturbances): (Option<Workspace>, _) = (None, 0);
        loop {
            let mut job = self.launcher()?;
            match &lowered {
                None => add_lowering(&mut job, &store, unit)?,
                Some(earlier) => {
                    for name in [file::LOWERED, file::LOWERED_WEIGHTS] {
                        let path = earlier.path(RETRY).join(name);
                        if path.exists() {
                            job.input(name, copy_of(path))?;
                        }
                    }
                }
            }
            job.commands
                .extend([deploy.assign(io_config.is_some()), deploy.generate()].map(tpuc_opt));
            job.input(file::LAYER_GROUP_CONFIG, Staged::Bytes(layer_group_config().into()))?;
            if let Some(config) = io_config {
                job.input(file::IO_CONFIG, Staged::Bytes(config.clone().into()))?;
            }
            for name in [file::BMODEL, file::OPERATIONS, file::IO_CONFIG] {
                job.optional_outputs.push(TreePath::new(name)?);
            }
            let laid_out = self.kernels.lay_out(deploy.chip, &mut job)?;

            let workspace = run.execute(&job)?;
            if let Ok(request) = fs_err::read(workspace.path(RETRY).join("kernel_request")) {
                run.log(
                    "mlkiln: the compiler stopped to ask for a kernel, and is run again with it\n",
                )?;
                let entry = self.kernels.provide(run, deploy.chip, &Request::parse(&request)?)?;
                ensure!(
                    !laid_out.contains(&entry),
                    "the compiler asked again for a kernel that it was given"
                );
                lowered = workspace.path(RETRY).join(file::LOWERED).exists().then_some(workspace);
            } else if !was_disturbed(&workspace, &mut disturbances)? {
                ensure!(
                    workspace.path(file::BMODEL).exists(),
                    "`tpuc-opt` exited with status 0 but wrote no bmodel"
                );
                check_nothing_was_dropped(workspace.folder())?;
                return Ok(workspace);
            }
        }
    }

    /// Only lowers `unit`, to [`file::LOWERED`].
    pub(crate) fn run_lowering(&self, run: &mut Run, unit: &Unit) -> Result<Workspace> {
        let (store, mut disturbances) = (run.store().clone(), 0);
        loop {
            let mut job = self.launcher()?;
            add_lowering(&mut job, &store, unit)?;
            job.output(file::LOWERED)?;
            let workspace = run.execute(&job)?;
            if !was_disturbed(&workspace, &mut disturbances)? {
                return Ok(workspace);
            }
        }
    }

    fn launcher<'a>(&self) -> Result<Job<'a>> {
        let mut job = toolchain_job(&self.tpu_mlir);
        job.input("tpuc-opt", script(include_str!("scripts/tpuc-opt.sh")))?;
        job.optional_outputs.push(TreePath::new(RETRY)?);
        Ok(job)
    }
}

fn add_lowering<'a>(job: &mut Job<'a>, store: &'a Store, unit: &'a Unit) -> Result<()> {
    job.input(file::TOP, Staged::Bytes(unit.module.text.clone().into()))?;
    job.input(
        file::TOP_WEIGHTS,
        Staged::Generated(std::sync::Arc::new(|file| write_npz(store, &unit.tensors, file))),
    )?;
    job.commands.push(tpuc_opt(unit.deploy.lower()));
    Ok(())
}

fn tpuc_opt(arguments: Vec<String>) -> Command {
    Command::new("./tpuc-opt").args(arguments)
}

fn copy_of(path: PathBuf) -> Staged<'static> {
    Staged::Generated(std::sync::Arc::new(move |file| {
        io::copy(&mut fs_err::File::open(&path)?.into_file(), file)?;
        Ok(())
    }))
}

fn was_disturbed(workspace: &Workspace, count: &mut u32) -> Result<bool> {
    let disturbed = workspace.path(RETRY).exists();
    *count += u32::from(disturbed);
    if *count >= MAX_DISTURBANCES {
        bail!(
            "/tmp/debug_cmd holds options that would change what the compiler does, and cannot be emptied; delete it"
        );
    }
    Ok(disturbed)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;

    /// Runs the launcher on a compiler that does `body`, with a private file for `/tmp/debug_cmd`.
    fn launch(body: &str) -> (ExitStatus, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let script = include_str!("scripts/tpuc-opt.sh").replace("/tmp/debug_cmd", "debug_cmd");
        let script = script.replace("\"$TPUC_ROOT/bin/tpuc-opt\"", "sh -c \"$BODY\" tpuc-opt");
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, "launcher", "top.mlir"]).env("BODY", body).current_dir(&folder);
        (shell.status().unwrap(), folder)
    }

    #[test]
    fn the_compiler_is_told_to_empty_debug_cmd() {
        let (status, folder) = launch(r#"[ "$*" = "top.mlir --debug_cmd=" ] && echo >debug_cmd"#);
        assert!(status.success() && !folder.path().join(RETRY).exists());
    }

    #[test]
    fn a_compile_after_which_debug_cmd_holds_options_does_not_count() {
        let (_, folder) = launch("echo global_op_type-tpu.Add >debug_cmd");
        assert!(folder.path().join(RETRY).join("debug_cmd").exists());
    }

    #[test]
    fn the_launcher_ends_as_the_compiler_did() {
        assert_eq!(launch("exit 3").0.code(), Some(3));
        assert_eq!(launch("kill -KILL $$").0.signal(), Some(9));
    }
}
