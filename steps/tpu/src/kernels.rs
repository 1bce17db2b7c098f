//! The kernels that the compiler builds just in time, such as attention.
//!
//! The compiler's own cache of them is never trusted: an entry that is listed but gone makes it
//! leave an operation out and exit with 0, it remembers failures, it knows no compiler version,
//! and it pastes its path into `rm -rf`. So each compile gets a private cache that holds only
//! finished kernels from our store, and can build none. When it lacks one, a stand-in for the
//! build script notes the request, the kernel is built as a job of its own, and the compile is run
//! again. The host's C compiler and cmake are therefore in the kernels' keys and in no other.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{CacheKey, Digest, Record, Store, TreePath};
use mlkiln_exec::{Command, Job, Staged, Text, Tool};
use mlkiln_graph::Run;
use serde::Deserialize;

use crate::chip::Chip;
use crate::compile::toolchain_job;

/// The programs that the kernels' CMake project needs from this machine.
const HOST_PROGRAMS: [&str; 3] = ["make", "cc", "c++"];
/// The private cache, in a compile's folder.
const CACHE: &str = "ppl";
const INDEX: &str = "ppl/flag.txt";
/// Statuses with which the kernel compiler says that a tile size does not fit local or L2 memory.
/// They are answers, not failures: the compiler goes on to a smaller size.
const DOES_NOT_FIT: [i32; 2] = [17, 26];
const LIBRARY: &str = "kernel.so";

/// Runs the toolchain's script, which has no `#!` line, and keeps the status of an answer.
const BUILD: &str = r#"sh "$PPL_PROJECT_ROOT/bin/ppl_jit.sh" "$@"
status=$?
echo $status >status
case $status in 17 | 26) ;; *) exit $status ;; esac"#;

/// Saves the third of a kernel's time in which CMake would try out the compilers.
const TRUST_THE_COMPILERS: &str =
    "set(CMAKE_C_COMPILER_FORCED TRUE)\nset(CMAKE_CXX_COMPILER_FORCED TRUE)\n";

/// What the compiler asked its build script for.
pub(crate) struct Request {
    /// The name of the entry in the compiler's cache.
    entry: u64,
    source: String,
    function: String,
    /// The chip, the constant arguments and the kind of build.
    options: Vec<String>,
}

impl Request {
    /// Reads the script's arguments, each ended by a zero byte.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let words: Vec<_> =
            str::from_utf8(bytes)?.split_terminator('\0').map(String::from).collect();
        let [source, function, _headers, folder, options @ ..] = &words[..] else {
            bail!("this compiler asks for its kernels in a way that mlkiln does not know");
        };
        let entry = Path::new(folder).file_name().and_then(|name| name.to_str()?.parse().ok());
        let plain = function.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let entry = entry
            .filter(|_| plain)
            .with_context(|| format!("cannot place the kernel {function}"))?;
        Ok(Self {
            entry,
            source: source.clone(),
            function: function.clone(),
            options: options.to_vec(),
        })
    }
}

#[derive(Clone)]
enum Answer {
    Built { function: String, library: Arc<[u8]> },
    DoesNotFit(i32),
}

/// Builds kernels, and remembers those that this build has asked for.
pub(crate) struct Kernels {
    tpu_mlir: Tool,
    cmake: Tool,
    host: Vec<PathBuf>,
    known: Mutex<BTreeMap<u64, (Chip, Answer)>>,
    keys: Mutex<Vec<CacheKey>>,
}

impl Kernels {
    /// Fails, naming them, if the host's programs are missing.
    pub fn new(tpu_mlir: Tool, cmake: Tool) -> Result<Self> {
        let host =
            mlkiln_toolchain::host::require(&HOST_PROGRAMS, "build the TPU compiler's kernels")?;
        Ok(Self { tpu_mlir, cmake, host, known: Mutex::default(), keys: Mutex::default() })
    }

    /// Gives a compile its private cache, with every kernel for `chip` that is known so far, and
    /// returns their entries.
    pub fn lay_out(&self, chip: Chip, job: &mut Job) -> Result<Vec<u64>> {
        let (mut index, mut entries) = (String::new(), Vec::new());
        for (entry, (_, answer)) in self.known().iter().filter(|(_, known)| known.0 == chip) {
            entries.push(*entry);
            match answer {
                Answer::DoesNotFit(status) => index += &format!("{entry} {status}\n"),
                Answer::Built { function, library } => {
                    job.input(&format!("{CACHE}/{entry}/compiled"), Staged::Bytes(Vec::new()))?;
                    job.input(
                        &format!("{CACHE}/{entry}/lib/lib{function}.so"),
                        Staged::Bytes(library.to_vec()),
                    )?;
                }
            }
        }
        job.input(INDEX, Staged::Bytes(index.into()))?.output(INDEX)?;
        job.input(
            "stand_in/ppl_jit.sh",
            crate::compile::script(include_str!("scripts/ppl_jit.sh")),
        )?;
        job.path.insert(0, Text::work() + "/stand_in");
        job.env.insert("MLKILN_JOB".into(), Text::work());
        job.env.insert("PPL_CACHE_PATH".into(), Text::work() + "/" + CACHE);
        // Above this many entries it would evict some, and still list them.
        job.env.insert("CACHE_ITEMS".into(), u32::MAX.to_string().into());
        Ok(entries)
    }

    /// Makes the kernel of `request` known, from the store or by building it. Returns its entry.
    pub fn provide(&self, run: &mut Run, chip: Chip, request: &Request) -> Result<u64> {
        let program = |(name, path): (&&str, &PathBuf)| -> Result<Tool> {
            Ok(Tool::new(*name, Digest::of(fs_err::read(path)?), Arc::new(path.clone())))
        };
        let host: Vec<_> =
            HOST_PROGRAMS.iter().zip(&self.host).map(program).collect::<Result<_>>()?;
        let tools: Vec<_> =
            host.iter().chain([&self.tpu_mlir, &self.cmake]).map(Tool::digest).collect();
        let key = CacheKey::of(
            "tpu kernel 1",
            &(tools, &request.source, &request.function, &request.options),
        );

        let store = run.store().clone();
        self.keys.lock().expect("no panic holds the lock").push(key);
        let _held = store.lock(key)?;
        let stored =
            store.record(key)?.ok().and_then(|(record, _)| answer(&store, request, &record).ok());
        let answer = match stored {
            Some(answer) => answer,
            None => {
                let record = self.build(run, request, host);
                let record = record
                    .with_context(|| format!("cannot build the kernel {}", request.function))?;
                store.put_record(key, &record)?;
                answer(&store, request, &record)?
            }
        };
        self.known().insert(request.entry, (chip, answer));
        Ok(request.entry)
    }

    /// The keys of all that [`provide`](Self::provide) was asked for.
    pub fn keys(&self) -> Vec<CacheKey> {
        self.keys.lock().expect("no panic holds the lock").clone()
    }

    fn build(&self, run: &mut Run, request: &Request, host: Vec<Tool>) -> Result<Record> {
        mlkiln_exec::detail(
            "Building",
            format_args!("the kernel {} for {}", request.function, run.id()),
        );
        let mut job = toolchain_job(&self.tpu_mlir);
        job.tools.push(self.cmake.clone());
        job.path.push(self.cmake.path("bin"));
        // It is keyed on this machine's compilers, so no other machine may build it.
        (job.programs, job.local_only) = (host, true);
        job.input("compilers.cmake", Staged::Bytes(TRUST_THE_COMPILERS.into()))?;
        job.env.insert("CMAKE_TOOLCHAIN_FILE".into(), Text::work() + "/compilers.cmake");
        let library = format!("kernel/lib/lib{}.so", request.function);
        job.output("status")?.optional_outputs.push(TreePath::new(&library)?);
        let command = Command::new("sh").args([
            "-c",
            BUILD,
            "ppl_jit.sh",
            &request.source,
            &request.function,
        ]);
        let command = command.arg(self.tpu_mlir.path("cross_toolchains/ppl_compile/inc"));
        job.commands.push(command.arg(Text::work() + "/kernel/").args(&request.options));

        let workspace = run.execute(&job)?;
        let status: i32 = fs_err::read_to_string(workspace.path("status"))?.trim().parse()?;
        let mut record = Record { facts: status.into(), ..Record::default() };
        if status == 0 {
            record
                .outputs
                .insert(TreePath::new(LIBRARY)?, run.store().put_file(&workspace.path(library))?);
        }
        Ok(record)
    }

    fn known(&self) -> std::sync::MutexGuard<'_, BTreeMap<u64, (Chip, Answer)>> {
        self.known.lock().expect("no panic holds the lock")
    }
}

fn answer(store: &Store, request: &Request, record: &Record) -> Result<Answer> {
    match (record.facts()?, record.outputs.get(LIBRARY)) {
        (0, Some(library)) => Ok(Answer::Built {
            function: request.function.clone(),
            library: store.read_content(library)?.into(),
        }),
        (status, _) if DOES_NOT_FIT.contains(&status) => Ok(Answer::DoesNotFit(status)),
        _ => bail!("the stored kernel is incomplete"),
    }
}

/// One operation in the list that the compiler writes beside a static bmodel.
#[derive(Deserialize)]
struct Operation {
    #[serde(rename = "file-line")]
    line: u64,
    opcode: String,
    #[serde(rename = "tiu_dma_id(before)")]
    before: Vec<u64>,
    #[serde(rename = "tiu_dma_id(after)")]
    after: Vec<u64>,
}

/// Fails if the compile in `folder` exited with 0 although a kernel failed or gave no commands.
pub(crate) fn check_nothing_was_dropped(folder: &Path) -> Result<()> {
    for line in fs_err::read_to_string(folder.join(INDEX))?.lines() {
        let status = line.split_whitespace().nth(1).and_then(|status| status.parse().ok());
        ensure!(
            status.is_some_and(|status| status == 0 || DOES_NOT_FIT.contains(&status)),
            "the compiler went on after a kernel had failed to build (`{line}`), so its bmodel was discarded"
        );
    }
    let Ok(list) = fs_err::read(folder.join(crate::deploy::file::OPERATIONS)) else {
        return Ok(());
    };
    let operations: Vec<Operation> =
        serde_json::from_slice(&list).context("cannot read the compiler's list of operations")?;
    // An operation is listed once for each core, and some cores may have nothing to do.
    let works = |line| operations.iter().any(|each| each.line == line && each.before != each.after);
    let dropped =
        operations.iter().find(|each| each.opcode.contains("Attention") && !works(each.line));
    match dropped {
        Some(Operation { opcode, .. }) => {
            bail!(
                "the compiler exited with 0 but generated no commands for {opcode}, so its bmodel was discarded"
            )
        }
        None => Ok(()),
    }
}
