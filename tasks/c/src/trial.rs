//! Compiling and running a module directly, without a project or a cache, as test suites do.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use mlkiln_codegen::harness::{INPUTS, OUTPUTS};
use mlkiln_codegen::{Interface, Options, Profile, generate};
use mlkiln_stablehlo::Tensor;

use crate::compiler::{HARNESS, PROGRAM, default_compiler, profile_flags, program_flags};
use crate::runner::Runner;

/// A compiled model in a folder.
pub struct Trial {
    /// How it is called.
    pub interface: Interface,
    folder: PathBuf,
}

impl Trial {
    /// Generates C in `folder`, and compiles it with the profile's compiler and flags, then `flags`.
    pub fn compile(
        text: impl AsRef<[u8]> + Send,
        options: &Options,
        flags: &[&str],
        folder: &Path,
    ) -> Result<Self> {
        let generated = generate(text, options)?;
        let profile = options.profile;
        generated.files.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))?;
        fs::write(folder.join(HARNESS), generated.interface.harness())?;
        let sources =
            generated.files.keys().filter(|name| name.ends_with(".c") || name.ends_with(".S"));
        let mut command = Command::new(default_compiler(profile));
        command.args(profile_flags(profile)).args(flags).args(["-o", PROGRAM, HARNESS]);
        command.args(sources.map(|name| format!("./{name}"))).args(program_flags(profile));
        finish(command.current_dir(folder))?;
        Ok(Self { interface: generated.interface, folder: folder.to_owned() })
    }

    /// Runs it once; for Coral, under qemu.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let named: Vec<_> =
            inputs.iter().map(|tensor| ("the tensor".into(), tensor.clone())).collect();
        Ok(execute(&self.interface, &self.folder, &named, 0)?.0)
    }
}

/// Runs the program in `folder`. Gives its outputs, and the seconds of `repeat` further runs.
pub fn execute(
    interface: &Interface,
    folder: &Path,
    inputs: &[(String, Tensor)],
    repeat: usize,
) -> Result<(Vec<Tensor>, Vec<f64>)> {
    execute_through(Runner::usual(interface.profile)?, interface, folder, inputs, repeat)
}

/// Like [`execute`], through `runner`.
pub(crate) fn execute_through(
    runner: Option<Runner>,
    interface: &Interface,
    folder: &Path,
    inputs: &[(String, Tensor)],
    repeat: usize,
) -> Result<(Vec<Tensor>, Vec<f64>)> {
    fs::write(folder.join(INPUTS), interface.pack(inputs)?)?;
    let program = std::path::absolute(folder.join(PROGRAM))?;
    ensure!(
        interface.profile != Profile::Coral || repeat == 0,
        "the profile `coral` runs under qemu, whose time says nothing about the chip"
    );
    let mut command = runner.map_or_else(|| Command::new(&program), |it| it.command(&program));
    // The program keeps its tensors until it ends.
    command.env("ASAN_OPTIONS", "detect_leaks=0");
    let times = finish(command.arg(repeat.to_string()).current_dir(folder))?;
    let times = times.lines().map(str::parse).collect::<Result<_, _>>()?;
    Ok((interface.unpack(&fs::read(folder.join(OUTPUTS))?)?, times))
}

fn finish(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run `{program}`"))?;
    mlkiln_exec::check_interrupt()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program}` ended with {}\n{said}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
