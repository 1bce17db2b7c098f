//! The Python process that runs upstream's converters. A build has at most one, started by the first
//! request that no cache answers, and it forks for each request.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use fs_err as fs;
use mlkiln_cache::{Digest, Scratch, Store};
use mlkiln_exec::{Ending, Group, SYSTEM_PATH, Tool, check_interrupt};
use mlkiln_toolchain::{Python, TPU_MLIR_ENV};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

const PACKAGE: &str = "mlkiln_bridge";
const SCRIPTS: &[(&str, &str)] = &[
    ("__init__.py", include_str!("mlkiln_bridge/__init__.py")),
    ("__main__.py", include_str!("mlkiln_bridge/__main__.py")),
    ("blocks.py", include_str!("mlkiln_bridge/blocks.py")),
    ("configs.py", include_str!("mlkiln_bridge/configs.py")),
    ("conversion.py", include_str!("mlkiln_bridge/conversion.py")),
    ("corrections.py", include_str!("mlkiln_bridge/corrections.py")),
    ("gguf_corrections.py", include_str!("mlkiln_bridge/gguf_corrections.py")),
    ("hooks.py", include_str!("mlkiln_bridge/hooks.py")),
    ("modules.py", include_str!("mlkiln_bridge/modules.py")),
    ("refusals.py", include_str!("mlkiln_bridge/refusals.py")),
    ("towers.py", include_str!("mlkiln_bridge/towers.py")),
    ("tracing.py", include_str!("mlkiln_bridge/tracing.py")),
];
/// Keeps numpy and PyTorch from their vector routines for powers, whose last bit depends on the
/// processor. Rotary frequencies are then the correctly rounded ones.
const EXACT_POWERS: [(&str, &str); 2] = [
    ("NPY_DISABLE_CPU_FEATURES", "AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL"),
    ("ATEN_CPU_CAPABILITY", "default"),
];
const LOG: &str = "log.txt";
/// The signal that ends a request whose time is up.
const SIGALRM: i32 = 14;

/// The converters of one toolchain.
pub struct Server {
    python: Python,
    tpu_mlir: Tool,
    store: Store,
    process: Mutex<Option<Process>>,
}

/// The threads that wait for a reply, by the request's id. None once the process has ended.
type Waiting = Mutex<Option<HashMap<u64, Sender<i32>>>>;

struct Process {
    group: Group,
    folder: Folder,
    next_id: u64,
    waiting: Arc<Waiting>,
}

/// A survey, or the generation of one group.
pub struct Request<'a> {
    /// The command line of `llm_convert.py`.
    pub arguments: &'a [String],
    pub trust_remote_code: bool,
    /// The group to generate; none for a survey.
    pub group: Option<&'a str>,
    pub deadline: Option<Instant>,
}

/// A scratch folder that is removed with this value.
pub struct Folder(pub PathBuf);

/// What a request left behind.
pub struct Reply {
    pub folder: Folder,
    ending: Ending,
}

/// The message of an exception that the converter raised.
#[derive(Debug)]
pub struct Refusal(pub String);

impl Server {
    pub fn new(python: Python, tpu_mlir: Tool, store: Store) -> Self {
        Self { python, tpu_mlir, store, process: Mutex::default() }
    }

    /// The environment and the toolchain, which every result depends on.
    pub fn tools(&self) -> [&Tool; 2] {
        [&self.python.tool, &self.tpu_mlir]
    }

    /// The digest of mlkiln's own Python, which every result depends on.
    pub fn scripts() -> Digest {
        Digest::of_value("bridge scripts", &SCRIPTS)
    }

    /// Sends a request and waits for its end. Requests of several threads run at once.
    pub fn ask(&self, request: &Request) -> Result<Reply> {
        let folder = Folder::new(&self.store)?;
        let (sender, receiver) = channel();
        let mut slot = self.process.lock();
        let process = match &mut *slot {
            Some(process) if process.waiting.lock().is_some() => process,
            ended => ended.insert(self.start()?),
        };
        process.next_id += 1;
        if let Some(waiting) = &mut *process.waiting.lock() {
            waiting.insert(process.next_id, sender);
        }
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        let line = serde_json::json!({
            "id": process.next_id,
            "folder": folder.0.to_str().context("the cache's path must be UTF-8 for Python")?,
            "arguments": request.arguments,
            "trust_remote_code": request.trust_remote_code,
            "group": request.group,
            "seconds": request.deadline.map_or(0, |deadline| left(deadline).as_secs() + 1),
        });
        let requests = process.group.child.stdin.as_mut().context("Python has no input")?;
        // If Python has ended, the missing reply says so.
        let _ = requests.write_all(format!("{line}\n").as_bytes());
        let early_log = process.folder.0.join(LOG);
        drop(slot);

        let status = receiver.recv();
        check_interrupt()?;
        let Ok(status) = status else {
            let logs = [early_log, folder.0.join(LOG)];
            let printed = logs.map(|log| fs::read_to_string(log).unwrap_or_default()).concat();
            bail!("the Python that runs upstream's converters ended early\n{}", printed.trim_end());
        };
        let ending = match Ending::from(ExitStatus::from_raw(status)) {
            Ending::Signalled(SIGALRM) => Ending::TimedOut,
            ending => ending,
        };
        Ok(Reply { folder, ending })
    }

    fn start(&self) -> Result<Process> {
        let interpreter = self.python.tool.root()?.join(&self.python.interpreter);
        let (root, folder) = (self.tpu_mlir.root()?, Folder::new(&self.store)?);
        fs::create_dir(folder.0.join(PACKAGE))?;
        for (name, text) in SCRIPTS {
            fs::write(folder.0.join(PACKAGE).join(name), text)?;
        }
        let mut command = Command::new(interpreter);
        // Unbuffered, without the user's own packages, and writing no bytecode into an install.
        command.args(["-usB", "-m", PACKAGE]).current_dir(&folder.0).env_clear();
        for (name, paths) in TPU_MLIR_ENV.iter().chain([&("PYTHONPATH", &["python"][..])]) {
            let mut value = search_path(&root, paths)?;
            if *name == "PATH" {
                value.push(format!(":{SYSTEM_PATH}"));
            }
            command.env(name, value);
        }
        command.envs(["HOME", "PWD", "TMPDIR"].map(|name| (name, &folder.0)));
        // Threads do not survive a fork, and the scheduler already fills the processors.
        command.envs(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"].map(|name| (name, "1")));
        command.envs([("PYTHONHASHSEED", "0"), ("PYTHONUTF8", "1"), ("HF_HUB_OFFLINE", "1")]);
        command.envs(EXACT_POWERS);
        let log = fs::File::create(folder.0.join(LOG))?.into_file();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
        mlkiln_exec::status("Starting", "Python for upstream's converters");
        let mut group = mlkiln_exec::spawn(&mut command)?;

        let replies = BufReader::new(group.child.stdout.take().context("Python has no output")?);
        let waiting = Arc::new(Mutex::new(Some(HashMap::<u64, Sender<i32>>::new())));
        let table = waiting.clone();
        std::thread::spawn(move || {
            let lock = || table.lock();
            let deliver = |line: String| {
                let (id, status) = line.split_once(' ')?;
                lock().as_mut()?.remove(&id.parse().ok()?)?.send(status.parse().ok()?).ok()
            };
            replies.lines().map_while(Result::ok).for_each(|line| _ = deliver(line));
            *lock() = None;
        });
        Ok(Process { group, folder, next_id: 0, waiting })
    }
}

fn search_path(root: &Path, paths: &[&str]) -> Result<OsString> {
    std::env::join_paths(paths.iter().map(|path| root.join(path)))
        .map_err(|_| anyhow!("Python cannot use {}, whose path has a colon", root.display()))
}

impl Reply {
    /// All that the converter printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.0.join(LOG)).unwrap_or_default()).into()
    }

    /// The result. The error of a converter that raised an exception is a [`Refusal`].
    pub fn result<T: DeserializeOwned>(&self) -> Result<T> {
        if self.ending.is_success() {
            return Ok(serde_json::from_slice(&fs::read(self.folder.0.join("result.json"))?)?);
        }
        match fs::read_to_string(self.folder.0.join("error.txt")) {
            Ok(message) => bail!(Refusal(message)),
            Err(_) => bail!(mlkiln_exec::CommandFailed {
                program: "upstream's converter".to_owned(),
                ending: self.ending
            }),
        }
    }
}

impl Folder {
    pub fn new(store: &Store) -> Result<Self> {
        let path = store.scratch().fresh_path();
        fs::create_dir(&path)?;
        Ok(Self(path))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        Scratch::remove(&self.0);
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "upstream's converter stopped: {}", self.0)
    }
}

impl std::error::Error for Refusal {}
