//! The kernels that the compiler builds just in time, such as attention.
//!
//! The compiler's own cache of them is never trusted: an entry that is listed but gone makes it
//! leave an operation out and exit with 0, it remembers failures, it knows no compiler version,
//! and it pastes its path into `rm -rf`. So each compile gets a private cache that holds only
//! finished kernels, and can build none. When it lacks one, a stand-in for the build script notes
//! the request, the compile requires the kernel's node, and it is run again. The host's C compiler
//! and cmake are therefore in the kernels' keys and in no other.

pub(crate) mod private_cache;
mod request;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mlkiln_cache::{Digest, Record, Store, TreePath};
use mlkiln_exec::{Command, Job, Staged, Text, Tool};
use mlkiln_graph::{Node, Run};
use parking_lot::Mutex;

pub(crate) use self::request::Request;
use self::request::{Answer, DOES_NOT_FIT};
use crate::chip::Chip;
use crate::toolchain::toolchain_job;

/// The kind of a kernel's node.
const KIND: &str = "tpu kernel";

/// The programs that the kernels' CMake project needs from this machine.
const HOST_PROGRAMS: [&str; 3] = ["make", "cc", "c++"];
/// The output of a kernel's node, unless the kernel does not fit. Its facts are the build's status.
const LIBRARY: &str = "kernel.so";

/// Runs the toolchain's script, which has no `#!` line, and keeps the status of an answer.
const BUILD: &str = r#"sh "$PPL_PROJECT_ROOT/bin/ppl_jit.sh" "$@"
status=$?
echo $status >status
case $status in 17 | 26) ;; *) exit $status ;; esac"#;

/// Saves the third of a kernel's time in which CMake would try out the compilers.
const TRUST_THE_COMPILERS: &str =
    "set(CMAKE_C_COMPILER_FORCED TRUE)\nset(CMAKE_CXX_COMPILER_FORCED TRUE)\n";

/// For each chip, the kernels by their entries in the compiler's cache.
type Known = HashMap<Chip, BTreeMap<u64, Answer>>;

/// The tools that build kernels, and the kernels that this process has asked for.
pub(crate) struct Kernels {
    tpu_mlir: Tool,
    cmake: Tool,
    /// Where [`HOST_PROGRAMS`] are.
    host_paths: Vec<PathBuf>,
    /// Each compile is given these from the start, so that few have to stop and ask.
    known: Mutex<Known>,
}

impl Kernels {
    /// Fails, naming them, if the host's programs are missing.
    pub fn new(tpu_mlir: Tool, cmake: Tool) -> Result<Self> {
        let host_paths =
            mlkiln_toolchain::host::require(&HOST_PROGRAMS, "build the TPU compiler's kernels")?;
        Ok(Self { tpu_mlir, cmake, host_paths, known: Mutex::default() })
    }

    /// The kernels for `chip` that have been [provided](Self::provide) so far, by their entries.
    pub fn known(&self, chip: Chip) -> BTreeMap<u64, Answer> {
        self.known.lock().get(&chip).cloned().unwrap_or_default()
    }

    /// Requires the node `TARGET/FUNCTION-DIGEST:kernel`, and makes its result known. The digest
    /// tells the variants of one function apart.
    pub fn provide(&self, run: &Run, target: &str, chip: Chip, request: &Request) -> Result<()> {
        let Request { source, function, options, entry } = request;
        let job = self.job(request)?;
        let variant = Digest::of_value("kernel", &(source, options)).short();
        let id = format!("{target}/{function}-{variant}:kernel");
        let node = Node::new(id, KIND, crate::logic::KERNEL).job(&job);
        let node = job.tools.iter().chain(&job.programs).fold(node, Node::tool);
        let record = run
            .require(node, |run| build(run, &job, function))
            .with_context(|| format!("cannot build the kernel {function}"))?;
        let answer = read_answer(run.store(), function, &record)?;
        self.known.lock().entry(chip).or_default().insert(*entry, answer);
        Ok(())
    }

    fn job(&self, request: &Request) -> Result<Job<'static>> {
        let Request { source, function, options, .. } = request;
        let mut job = toolchain_job(&self.tpu_mlir);
        job.tools.push(self.cmake.clone());
        job.path.push(self.cmake.path("bin"));
        for (name, path) in HOST_PROGRAMS.into_iter().zip(&self.host_paths) {
            let digest = Digest::of(fs_err::read(path)?);
            job.programs.push(Tool::new(name, digest, Arc::new(path.clone())));
        }
        // It is keyed on this machine's compilers, so no other machine may build it.
        job.local_only = true;
        job.input("compilers.cmake", Staged::Script(TRUST_THE_COMPILERS))?;
        job.env.insert("CMAKE_TOOLCHAIN_FILE".into(), Text::work() + "/compilers.cmake");
        job.output("status")?.optional_outputs.push(TreePath::new(built_library(function))?);
        let command = Command::new("sh")
            .args(["-c", BUILD, "ppl_jit.sh", source, function])
            .arg(self.tpu_mlir.path("cross_toolchains/ppl_compile/inc"))
            .arg(Text::work() + "/kernel/")
            .args(options);
        job.commands.push(command);
        Ok(job)
    }
}

/// Where the job leaves the kernel `function`.
fn built_library(function: &str) -> String {
    format!("kernel/lib/lib{function}.so")
}

/// The work of a kernel's node.
fn build(run: &mut Run, job: &Job, function: &str) -> Result<()> {
    let workspace = run.execute(job)?;
    let status: i32 = fs_err::read_to_string(workspace.path("status"))?.trim().parse()?;
    if status == 0 {
        let library = run.store().put_file(&workspace.path(built_library(function)))?;
        run.output(LIBRARY, library)?;
    }
    run.set_facts(&status)
}

fn read_answer(store: &Store, function: &str, record: &Record) -> Result<Answer> {
    match (record.facts()?, record.outputs.get(LIBRARY)) {
        (0, Some(library)) => Ok(Answer::Built {
            function: function.to_owned(),
            library: store.read_content(library)?.into(),
        }),
        (status, _) if DOES_NOT_FIT.contains(&status) => Ok(Answer::DoesNotFit(status)),
        _ => bail!("the stored kernel {function} is incomplete"),
    }
}
