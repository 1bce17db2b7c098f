//! The output folder of `llm_convert.py`.
//!
//! Each file appears whole or not at all, the bmodel last. Nothing that an earlier conversion left
//! under another name is removed.

use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;
use jiff::ZonedDateTime;
use jiff::civil::DateTime;
use mlkiln_cache::{Content, Store, Tree, TreePath, ensure_space, replace_file};
use mlkiln_tpu::Chip;
use serde_json::{Map, Value};

use crate::options::Options;

const MLIR_FOLDER: &str = "tmp_mlir_analyse";
/// The local time in a bmodel's name.
const TIME_FORMAT: &str = "%Y%m%d_%H%M%S";

/// Where the files of one conversion go.
pub struct Layout {
    folder: PathBuf,
    /// The name of the folder of pieces, and the start of the bmodel's.
    stem: String,
    /// What follows the time in the bmodel's name. None if only MLIR is made.
    ending: Option<&'static str>,
}

impl Layout {
    /// `decided` is the target's provenance. It has the `quantize` and `dynamic` that are really
    /// built, where the model overrides those that were asked for.
    pub fn new(
        folder: PathBuf,
        model_name: &str,
        options: &Options,
        decided: &Map<String, Value>,
    ) -> Result<Self> {
        let Options { seq_length, chip, num_device, num_core, .. } = options;
        let quantize =
            decided.get("quantize").and_then(Value::as_str).context("the plan has no mode")?;
        let spread = if *chip == Chip::Bm1684x {
            format!("{num_device}dev")
        } else {
            format!("{num_core}core")
        };
        let history = if options.use_history_kv { "_history" } else { "" };
        let shapes =
            if decided.get("dynamic") == Some(&Value::Bool(true)) { "dynamic" } else { "static" };
        let stem =
            format!("{model_name}_{quantize}_seq{seq_length}_{chip}_{spread}{history}_{shapes}");
        Ok(match options.only_mlir {
            true => Self { folder, stem: MLIR_FOLDER.to_owned(), ending: None },
            false => Self {
                folder,
                stem,
                ending: Some(if options.is_pipeline() { "_pp.tar" } else { ".bmodel" }),
            },
        })
    }

    /// Writes a target's outputs, of which `main` is the model. Gives their names, the model's first.
    pub fn deliver(&self, store: &Store, tree: &Tree, main: &TreePath) -> Result<Vec<String>> {
        let mut files: Vec<_> = tree.iter().collect();
        files.sort_by_key(|(path, _)| path.is_within(main.as_str()));
        let mut names = Vec::new();
        for (path, content) in files {
            let name = match self.ending {
                _ if !path.is_within(main.as_str()) => path.to_string(),
                Some(ending) => self.model_name(store, content, ending)?,
                None => format!("{MLIR_FOLDER}{}", &path.as_str()[main.as_str().len()..]),
            };
            write(store, content, &self.folder.join(&name))?;
            names.push(name);
        }
        names.reverse();
        Ok(names)
    }

    /// Writes `PIECE/PIECE.STEP` into the folder of pieces.
    pub fn deliver_piece(
        &self,
        store: &Store,
        piece: &str,
        step: &str,
        content: &Content,
    ) -> Result<()> {
        write(store, content, &self.folder.join(format!("{}/{piece}/{piece}.{step}", self.stem)))
    }

    /// The bmodel's file name. If the newest file for these settings has this content already, its
    /// name is kept; otherwise the name holds the present time.
    fn model_name(&self, store: &Store, content: &Content, ending: &str) -> Result<String> {
        let is_ours = |name: &String| {
            let time = name
                .strip_prefix(&format!("{}_", self.stem))
                .and_then(|rest| rest.strip_suffix(ending));
            time.is_some_and(|time| DateTime::strptime(TIME_FORMAT, time).is_ok())
        };
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let newest =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_ours).max();
        match newest {
            Some(name) if holds(store, content, &self.folder.join(&name)) => Ok(name),
            _ => {
                Ok(format!("{}_{}{ending}", self.stem, ZonedDateTime::now().strftime(TIME_FORMAT)))
            }
        }
    }
}

/// Writes `content` to `path` in one step, unless the file has it already.
fn write(store: &Store, content: &Content, path: &Path) -> Result<()> {
    if holds(store, content, path) {
        return Ok(());
    }
    ensure_space(path.parent().context("an output is in a folder")?, content.size())?;
    replace_file(path, |aside| store.write_file(content, aside).map(drop))
}

/// Whether the file at `path` has the bytes of `content`.
fn holds(store: &Store, content: &Content, path: &Path) -> bool {
    let same_size =
        path.metadata().is_ok_and(|found| found.is_file() && found.len() == content.size());
    same_size
        && fs::File::open(path)
            .is_ok_and(|file| store.copy_to(content, &mut Comparison(BufReader::new(file))).is_ok())
}

/// A sink that fails at the first byte which its file does not have too.
struct Comparison<R>(R);

impl<R: Read> Write for Comparison<R> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut theirs = vec![0; bytes.len()];
        self.0.read_exact(&mut theirs)?;
        if theirs == bytes { Ok(bytes.len()) } else { Err(io::Error::other("the file differs")) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
