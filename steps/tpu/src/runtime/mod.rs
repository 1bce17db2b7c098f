//! A bmodel loaded by Sophgo's runtime, on the emulator of its chip.
//!
//! The runtime ends its process on any fault, and loads its chip's libraries by fixed names. So it
//! runs in a child, `serve.c`, in a private folder that holds links of those names. The install is
//! never written to.

use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::Scratch;
use mlkiln_exec::{Group, check_interrupt, log_excerpt};
use mlkiln_graph::NodeRef;
use mlkiln_plan::commands::Project;

use crate::bmodel::Bmodel;
use crate::chip::Chip;

const SOURCE: &str = include_str!("serve.c");
const HEADERS: &str = "cross_toolchains/ppl_compile/deps/runtime/bmlib/include";
/// The subfolder for the files that nodes have made.
const OUTPUTS: &str = "outputs";
const LOG: &str = "log";
/// How many lines of the log an error shows.
const LOG_LINES: usize = 12;

/// A node, and the path of one of its outputs.
pub type Output<'a> = (NodeRef, &'a str);

/// A stage of a net, by its number among those of the [`Net`](crate::bmodel::Net).
#[derive(Clone, Copy, Debug)]
pub struct StageRef<'a> {
    /// The net's name.
    pub net: &'a str,
    /// The stage's number.
    pub stage: usize,
}

/// A running emulator with one bmodel. Dropping it ends its process and removes its files.
pub struct Emulator {
    process: Group,
    folder: Folder,
    bmodel: Bmodel,
    file_size: u64,
    allocated: u64,
}

/// A private folder, which is removed when this is dropped.
struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        Scratch::remove(&self.0);
    }
}

impl Emulator {
    /// Builds the `bmodel` of the target `name`, and loads it. A `companion` is built too, and is
    /// then at [`output`](Self::output).
    pub fn start(
        project: &dyn Project,
        name: &str,
        chip: Chip,
        bmodel: Output,
        companion: Option<Output>,
    ) -> Result<Self> {
        let libraries = libraries(chip)?;
        let planner = project.planner();
        let folder = Folder(planner.store().scratch().fresh_path());
        for (node, path) in [bmodel].into_iter().chain(companion) {
            let (path, file) = (path.to_owned(), folder.0.join(OUTPUTS).join(path));
            let id = format!("{name}/{path}:emulator");
            project.reach(planner.graph().goal(id, node, move |done| {
                fs_err::create_dir_all(file.parent().context("a file lies in a folder")?)?;
                done.store().write_file(done.content(node, &path)?, &file).map(drop)
            }))?;
        }
        let file = folder.0.join(OUTPUTS).join(bmodel.1);
        let bmodel = Bmodel::open(&file)?;

        let toolchain = mlkiln_toolchain::tpu_mlir(planner)?.tool.root()?;
        symlink(toolchain.join("lib"), folder.0.join("lib"))?;
        for (name, library) in ["libcmodel.so", "libbmlib.so.0"].into_iter().zip(libraries) {
            symlink(Path::new("lib").join(library), folder.0.join(name))?;
        }
        compile_server(&folder.0, &toolchain)?;
        let mut serve = Command::new(folder.0.join("serve"));
        serve.arg(&file).current_dir(&folder.0).env_clear();
        serve.env("LD_LIBRARY_PATH", ".:lib:lib/third_party");
        serve.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(create_log(&folder.0)?);
        let process = mlkiln_exec::spawn(&mut serve)?;
        let file_size = fs_err::metadata(&file)?.len();
        let mut emulator = Self { process, folder, bmodel, file_size, allocated: 0 };
        emulator.exchange("load the bmodel", &[], &mut [])?;
        Ok(emulator)
    }

    /// The tables of the loaded bmodel.
    pub fn bmodel(&self) -> &Bmodel {
        &self.bmodel
    }

    /// The size of the loaded bmodel's file, in bytes.
    pub fn file_size(&self) -> u64 {
        self.file_size
    }

    /// Where the companion with this `path` lies.
    pub fn output(&self, path: &str) -> PathBuf {
        self.folder.0.join(OUTPUTS).join(path)
    }

    /// The most device memory that the runtime has held so far, in bytes.
    pub fn allocated(&self) -> u64 {
        self.allocated
    }

    /// Puts `bytes` into an input of a stage, from `offset` on.
    pub fn write(&mut self, at: StageRef, input: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        let StageRef { net, stage } = at;
        let line = format!("write {net} {stage} {input} {offset} {}\n", bytes.len());
        self.exchange(&format!("fill {net}"), &[line.as_bytes(), bytes], &mut [])
    }

    /// The first `size` bytes of an output of a stage. Running any net may overwrite it.
    pub fn read(&mut self, at: StageRef, output: usize, size: usize) -> Result<Vec<u8>> {
        let StageRef { net, stage } = at;
        let line = format!("read {net} {stage} {output} 0 {size}\n");
        let mut bytes = vec![0; size];
        self.exchange(&format!("read from {net}"), &[line.as_bytes()], &mut bytes)?;
        Ok(bytes)
    }

    /// Runs a stage. For a dynamic net, `lengths` replace the second axis of its first inputs.
    pub fn run(&mut self, at: StageRef, lengths: &[usize]) -> Result<()> {
        let StageRef { net, stage } = at;
        let line = format!("run {net} {stage} 0 0 {}\n", lengths.len());
        let lengths: Vec<_> = lengths.iter().flat_map(|&n| (n as i32).to_ne_bytes()).collect();
        self.exchange(&format!("run {net}"), &[line.as_bytes(), &lengths], &mut [])
    }

    /// Sends `request`, and fills `answer`. `action` says what it asks for.
    fn exchange(&mut self, action: &str, request: &[&[u8]], answer: &mut [u8]) -> Result<()> {
        let child = &mut self.process.child;
        let pipes = child.stdin.as_mut().zip(child.stdout.as_mut());
        let (requests, answers) = pipes.context("the emulator has no pipes")?;
        let mut allocated = [0; 8];
        let exchanged = (request.iter().try_for_each(|part| requests.write_all(part)))
            .and_then(|()| answers.read_exact(answer))
            .and_then(|()| answers.read_exact(&mut allocated));
        check_interrupt()?;
        if exchanged.is_err() {
            let (status, cause) = (child.wait()?, cause(&self.folder.0));
            bail!("Sophgo's runtime ended with {status} when it was to {action}:\n{cause}");
        }
        self.allocated = u64::from_ne_bytes(allocated);
        Ok(())
    }
}

/// The emulator of `chip` and its device library. Fails if libbmrt does not drive that chip.
fn libraries(chip: Chip) -> Result<[&'static str; 2]> {
    let usual = "libbmlib_bm1684x.so.0";
    Ok(match chip {
        Chip::Bm1684x => ["libcmodel_bm1684x.so", usual],
        Chip::Bm1688 | Chip::Cv186x => ["libcmodel_bm1688.so", usual],
        Chip::Bm1684x2 => ["libcmodel_bm1684x2.so", "libbmlib_bm1684x2.so.0"],
        Chip::Bm1690 | Chip::Bm1690e => bail!(
            "{chip} has a runtime of its own, which `--emulator` does not drive; \
                 `mlkiln verify` runs its pieces on the emulator"
        ),
    })
}

fn compile_server(folder: &Path, toolchain: &Path) -> Result<()> {
    let compiler = mlkiln_toolchain::host::require(&["cc"], "run a model on the emulator")?;
    fs_err::write(folder.join("serve.c"), SOURCE)?;
    let mut compile = Command::new(&compiler[0]);
    compile.args(["serve.c", "-o", "serve", "-I"]).arg(toolchain.join(HEADERS));
    // `-rdynamic` lets the server's functions stand in front of the device library's.
    compile.args(["lib/libbmrt.so.1.0", "libbmlib.so.0", "-ldl", "-rdynamic"]);
    compile.arg("-Wl,--allow-shlib-undefined").current_dir(folder);
    compile.stdin(Stdio::null()).stdout(Stdio::null()).stderr(create_log(folder)?);
    let (ending, _) = mlkiln_exec::spawn(&mut compile)?.wait(None)?;
    ensure!(ending.is_success(), "cc cannot build the emulator's driver:\n{}", cause(folder));
    Ok(())
}

fn create_log(folder: &Path) -> Result<std::fs::File> {
    Ok(fs_err::File::create(folder.join(LOG))?.into_file())
}

/// The lines of the log that tell why a program failed.
fn cause(folder: &Path) -> String {
    let log = fs_err::read(folder.join(LOG)).unwrap_or_default();
    log_excerpt(&String::from_utf8_lossy(&log), LOG_LINES)
}
