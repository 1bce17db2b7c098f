//! Sophgo's own converter, as the reference for what a bmodel should be.
//!
//! A conversion is slow, so its result is kept between runs under the content of the checkpoint and
//! the flags. Failures are never kept.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::{dev_dir, repository, toolchain_dir};

/// Makes upstream's rotary frequencies the correctly rounded ones, which numpy's and PyTorch's vector
/// routines do not give.
const EXACT_POWERS: [(&str, &str); 2] = [
    ("NPY_DISABLE_CPU_FEATURES", "AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL"),
    ("ATEN_CPU_CAPABILITY", "default"),
];

fn tool(name: &str) -> PathBuf {
    repository().join("tools").join(name)
}

fn lock(path: &Path) -> File {
    fs::create_dir_all(path.parent().expect("a lock is in a folder")).expect("the lock's folder");
    let file = File::create(path).expect("a lock file");
    file.lock().expect("a file lock");
    file
}

/// Runs a command that must succeed, and returns what it printed.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, err] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text).into_owned());
    let tail =
        |text: &str| text[text.floor_char_boundary(text.len().saturating_sub(3000))..].to_owned();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}\n{}",
        output.status,
        tail(&out),
        tail(&err)
    );
    out
}

/// Upstream's Python environment, installed on first need.
pub fn environment() -> &'static Path {
    static ENVIRONMENT: OnceLock<PathBuf> = OnceLock::new();
    ENVIRONMENT.get_or_init(|| {
        let dir = dev_dir().join("upstream");
        let _lock = lock(&dev_dir().join("upstream.lock"));
        succeed(Command::new(tool("install-upstream")).arg(&dir));
        dir
    })
}

/// The `tpu_mlir` folder of that environment.
pub fn package() -> PathBuf {
    environment().join("lib/python3.10/site-packages/tpu_mlir")
}

/// A program of that environment, such as `llm_convert.py`, `python` or `tpuc-opt`.
pub fn command(program: &str) -> Command {
    let bin = environment().join("bin");
    let mut command = Command::new(bin.join(program));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([bin].into_iter().chain(std::env::split_paths(&path)));
    command.env("PATH", path.expect("a PATH"));
    // Past its limit of entries, the compiler's kernel cache miscompiles silently.
    command.env("PPL_CACHE_PATH", dev_dir().join("upstream-kernels")).env("CACHE_ITEMS", "100000");
    command.envs(EXACT_POWERS);
    command
}

/// The folder of a checkpoint of tools/make_tiny.py, with two layers. It is kept, so leave it as it is.
pub fn tiny(name: &str) -> PathBuf {
    let script = tool("make_tiny.py");
    let version = blake3::hash(&fs::read(&script).expect("make_tiny.py")).to_hex();
    let dir = dev_dir().join("tiny").join(&version[..16]);
    let _lock = lock(&dev_dir().join("tiny/lock"));
    if !dir.exists() {
        // All at once, since the imports take longer than any checkpoint.
        let work = tempfile::tempdir_in(dev_dir().join("tiny")).expect("a folder for checkpoints");
        succeed(command("python").arg(script).arg("--layers=2").arg(work.path().join("all")));
        fs::rename(work.path().join("all"), &dir).expect("keeping the checkpoints");
    }
    dir.join(name)
}

/// What `llm_convert.py` leaves in its output folder, without the pieces.
pub struct Reference {
    /// Holds `config/`, and the bmodel or the tar of a pipeline.
    pub dir: PathBuf,
}

impl Reference {
    /// The result of `llm_convert.py -m MODEL FLAGS`, for a folder or a GGUF file.
    pub fn of(model: &Path, flags: &[impl AsRef<str>]) -> Self {
        Self::made_by(model, flags, "", |mut convert, _| drop(succeed(&mut convert)))
    }

    /// Makes a reference where upstream needs help. `run` gets the command and its output folder, and `recipe`
    /// must change when `run` does.
    pub fn made_by(
        model: &Path,
        flags: &[impl AsRef<str>],
        recipe: &str,
        run: impl FnOnce(Command, &Path),
    ) -> Self {
        let flags: Vec<&str> = flags.iter().map(AsRef::as_ref).collect();
        let mut key = blake3::Hasher::new();
        key.update(format!("tpu_mlir 1.30.2 {flags:?} {recipe:?} {EXACT_POWERS:?}").as_bytes());
        hash_files(
            if model.is_dir() { model } else { model.parent().expect("a folder") },
            &mut key,
        );
        if !model.is_dir() {
            key.update(model.file_name().expect("a file").as_encoded_bytes());
        }
        let references = dev_dir().join("references");
        let dir = references.join(&key.finalize().to_hex()[..24]);
        if !dir.exists() {
            // Upstream uses every core by itself, and gigabytes of memory.
            let _lock = lock(&references.join("lock"));
            if !dir.exists() {
                let work = tempfile::tempdir_in(&references).expect("a folder for upstream");
                let out = work.path().join("out");
                let mut convert = command("llm_convert.py");
                convert
                    .current_dir(work.path())
                    .arg("-m")
                    .arg(model)
                    .args(&flags)
                    .arg("-o")
                    .arg(&out);
                run(convert, &out);
                let pieces = entries(&out)
                    .into_iter()
                    .filter(|path| path.is_dir() && !path.ends_with("config"));
                pieces.for_each(|pieces| fs::remove_dir_all(pieces).expect("removing the pieces"));
                fs::rename(out, &dir).expect("keeping the reference");
            }
        }
        Self { dir }
    }

    /// The one file with this extension: `bmodel`, or `tar` for a pipeline.
    pub fn file(&self, extension: &str) -> PathBuf {
        let found = entries(&self.dir)
            .into_iter()
            .find(|path| path.extension().is_some_and(|e| e == extension));
        found.unwrap_or_else(|| panic!("no .{extension} file in {}", self.dir.display()))
    }
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    let listing =
        fs::read_dir(dir).unwrap_or_else(|error| panic!("cannot list {}: {error}", dir.display()));
    let mut paths: Vec<_> = listing.map(|entry| entry.expect("a folder's entry").path()).collect();
    paths.sort();
    paths
}

fn hash_files(dir: &Path, key: &mut blake3::Hasher) {
    for path in entries(dir) {
        key.update(format!("{:?}", path.file_name()).as_bytes());
        if path.is_dir() {
            hash_files(&path, key);
        } else {
            key.update_reader(File::open(&path).expect("a model's file")).expect("a model's file");
        }
    }
}

/// Asserts that tools/bmodel_diff.py calls two bmodels the same model. It needs the toolchain that
/// built one of them, but not upstream's environment.
pub fn assert_same_model(ours: &Path, theirs: &Path) {
    succeed(
        Command::new("python3")
            .arg(tool("bmodel_diff.py"))
            .arg(toolchain_dir())
            .arg(ours)
            .arg(theirs),
    );
}

/// Asserts that two folders hold the same files with the same bytes.
pub fn assert_same_files(ours: &Path, theirs: &Path) {
    succeed(Command::new("diff").arg("-rq").arg(ours).arg(theirs));
}
