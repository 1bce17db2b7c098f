//! The job that runs a piece on its chip's emulator and in the float interpreter.
//!
//! The runtime loads `libcmodel.so` and `libbmlib.so.0`, whatever the chip. The toolchain's own
//! runner points those two at the chip by replacing them in the install; here they are links in the
//! job's folder, which comes first on the library path. So the install is never written to, and
//! emulators of different chips can run side by side.

use anyhow::{Context, Result};
use mlkiln_exec::{Command, Job, Staged, Text, Tool};
use mlkiln_toolchain::Python;
use serde::{Deserialize, Serialize};

use crate::bmodel::Bmodel;
use crate::chip::Chip;
use crate::deploy::Deploy;
use crate::toolchain::toolchain_job;

const SCRIPTS: [(&str, &str); 2] =
    [("emulate.py", include_str!("emulate.py")), ("reference.py", include_str!("reference.py"))];
const RESULT: &str = "agreement.json";
/// The runtime prints pages, which would bury the message about a faulty piece.
const QUIET_UNLESS_IT_FAILS: &str =
    r#""$@" >printed 2>&1 || { status=$?; cat printed; exit $status; }"#;
/// The folder of the job that holds the links to the chip's libraries.
const LIBRARIES: &str = "chip";

/// The facts of an emulator check that found no fault.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Emulation {
    /// The piece ran, with these outputs.
    Ran(Vec<Agreement>),
    /// The piece cannot be run, for this reason.
    Declined(String),
}

/// How one output of the emulator agrees with the float reference.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    /// The output's name.
    pub name: String,
    /// The cosine of the angle between the emulator's output and the reference; 0 if that output is
    /// not finite.
    pub cosine: f64,
    /// The norm of the emulator's output, divided by that of the reference.
    pub scale: f64,
}

/// The Python module of a chip's runtime, its emulator and its device library.
fn runtime(chip: Chip) -> [&'static str; 3] {
    let usual = "libbmlib_bm1684x.so.0";
    match chip {
        Chip::Bm1684x => ["pyruntime_bm", "libcmodel_bm1684x.so", usual],
        Chip::Bm1688 | Chip::Cv186x => ["pyruntime_bm", "libcmodel_bm1688.so", usual],
        Chip::Bm1684x2 => ["pyruntime_bm", "libcmodel_bm1684x2.so", "libbmlib_bm1684x2.so.0"],
        Chip::Bm1690 => ["pyruntime_tpuv7", "libtpuv7_emulator.so", usual],
        Chip::Bm1690e => ["pyruntime_tpuv7", "libtpuv7.1_emulator.so", usual],
    }
}

/// Why the runtime cannot load `bmodel` on an emulator, if that is known beforehand.
pub(super) fn obstacle(deploy: &Deploy, bmodel: &Bmodel) -> Option<&'static str> {
    if deploy.num_device > 1 {
        return Some("it is split over several devices");
    }
    let needs_working_memory = matches!(deploy.chip, Chip::Bm1690 | Chip::Bm1690e);
    (needs_working_memory && bmodel.root().number("neuron_size") == 0)
        .then_some("this chip's runtime cannot load a net that needs no working memory")
}

/// The job for a piece that was compiled with `deploy`. It reads the piece's MLIR, weights and
/// bmodel under the names that they have in a compile.
pub(super) fn job(
    tpu_mlir: &Tool,
    python: &Python,
    deploy: &Deploy,
    seed: u64,
) -> Result<Job<'static>> {
    let [module, emulator, device] = runtime(deploy.chip);
    let library = |name: &str| tpu_mlir.path(&format!("lib/{name}"));
    let mut job = toolchain_job(tpu_mlir);
    job.tools.push(python.tool.clone());
    let installed = job.env.remove("LD_LIBRARY_PATH").context("the toolchain has no libraries")?;
    let own = Text::work() + "/" + LIBRARIES;
    job.env.insert("LD_LIBRARY_PATH".into(), Text::search_path([own, installed]));
    job.env.insert("PYTHONPATH".into(), tpu_mlir.path("python"));
    if deploy.chip == Chip::Bm1690e {
        job.env.insert("TPU_EMULATOR_PATH".into(), library(emulator));
        job.env.insert("TPU_RT_CORE_NUM".into(), "4".into());
    }
    for (name, text) in SCRIPTS {
        job.input(name, Staged::Script(text))?;
    }
    job.output(RESULT)?;
    let link = |to: &str, name: &str| {
        Command::new("ln").arg("-s").arg(library(to)).arg(format!("{LIBRARIES}/{name}"))
    };
    job.commands = vec![
        Command::new("mkdir").arg(LIBRARIES),
        link(emulator, "libcmodel.so"),
        link(device, "libbmlib.so.0"),
        Command::new("sh").args(["-c", QUIET_UNLESS_IT_FAILS, "sh"]).arg(python.program()).args([
            "-B",
            "emulate.py",
            module,
            deploy.addr_mode.name(),
            &seed.to_string(),
            RESULT,
        ]),
    ];
    Ok(job)
}

/// Reads the result of a finished [`job`].
pub(super) fn read(workspace: &mlkiln_exec::Workspace) -> Result<Emulation> {
    Ok(serde_json::from_slice(&fs_err::read(workspace.path(RESULT))?)?)
}
