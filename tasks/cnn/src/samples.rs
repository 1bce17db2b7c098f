//! The folder that int8 is calibrated on, as an input by content.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use mlkiln_cache::{Source, TreePath};
use mlkiln_exec::{Job, Staged};
use mlkiln_graph::{Finished, Input, Node};
use mlkiln_plan::{Planner, Settings};

/// The folder of samples in a job.
pub const FOLDER: &str = "samples";

/// What the calibrator reads, by extension. It takes one kind at a time.
const KINDS: &[(&str, &[&str])] = &[
    ("images", &["jpg", "jpeg", "jfif", "png", "bmp"]),
    (".npy files", &["npy"]),
    (".npz files", &["npz"]),
    (".yuv files", &["yuv"]),
];

/// The samples below a folder. Other files, and hidden ones, are no inputs.
#[derive(Clone)]
pub struct Samples {
    written: String,
    files: Files,
    /// How many of them are used.
    most: usize,
}

#[derive(Clone)]
enum Files {
    Known(BTreeMap<TreePath, Source>),
    Built(Input),
}

impl Samples {
    /// The samples in the folder that `key` names, which may be another target's output.
    pub fn find(planner: &Planner, settings: &Settings, key: &str) -> Result<Self> {
        let written = settings.text(key).unwrap_or_default().to_owned();
        if !planner.file().producers_of(&written).is_empty() {
            let files =
                Files::Built(planner.input(settings, key, written.trim_end_matches('/'))?);
            return Ok(Self { written, files, most: usize::MAX });
        }
        let folder = planner.file().resolve(&written);
        match folder.metadata() {
            Ok(found) if found.is_dir() => {}
            Ok(_) => bail!(settings.problem(key, format_args!("`{written}` is not a folder"))),
            Err(error) => bail!(planner.missing(settings, key, &written, &error)),
        }
        let keep = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            !name.starts_with('.') && (kind_of(&name).is_some() || path.is_dir())
        };
        let files = planner.files().tree(&folder, keep)?;
        for path in files.keys() {
            planner.ensure_ordinary(settings, key, &written, &folder.join(path))?;
        }
        let sizes = files.iter().map(|(path, source)| (path, source.size()));
        check(&written, sizes).map_err(|error| settings.problem(key, error))?;
        Ok(Self { written, files: Files::Known(files), most: usize::MAX })
    }

    /// The first sample alone, in the order of their paths.
    pub fn first(&self) -> Self {
        Self { most: 1, ..self.clone() }
    }

    /// Keys `node` on the samples.
    pub fn declare(&self, node: Node) -> Node {
        match &self.files {
            Files::Known(files) => files
                .iter()
                .take(self.most)
                .fold(node, |node, (path, file)| node.source(format!("sample {path}"), file)),
            Files::Built(folder) => node.input("samples", folder),
        }
    }

    /// Puts the samples into [`FOLDER`], in order, under names that the calibrator can take.
    pub fn stage(&self, done: &Finished, job: &mut Job<'_>) -> Result<()> {
        let files: Vec<_> = match &self.files {
            Files::Known(files) => files
                .iter()
                .map(|(path, file)| (path.clone(), Staged::Source(file.clone())))
                .collect(),
            Files::Built(Input::Output(node, folder)) => {
                let mut files = done.outputs_within(*node, folder)?;
                files.retain(|path, _| kind_of(path.as_str()).is_some());
                check(&self.written, files.iter().map(|(path, file)| (path, file.size())))?;
                files.into_iter().map(|(path, file)| (path, Staged::Stored(file))).collect()
            }
            Files::Built(Input::Source(_)) => bail!("`{}` is not a folder", self.written),
        };
        for (index, (path, file)) in files.into_iter().take(self.most).enumerate() {
            let name = path.as_str().rsplit('/').next().unwrap_or_default().to_lowercase();
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_");
            job.input(
                &format!("{FOLDER}/{index:08}-{}", &name[name.len().saturating_sub(200)..]),
                file,
            )?;
        }
        Ok(())
    }
}

fn kind_of(name: &str) -> Option<&'static str> {
    let extension = name.rsplit_once('.')?.1.to_lowercase();
    KINDS.iter().find(|(_, extensions)| extensions.contains(&&*extension)).map(|kind| kind.0)
}

/// Refuses a folder without samples, with an empty one, or with samples of two kinds.
fn check<'a>(written: &str, files: impl Iterator<Item = (&'a TreePath, u64)>) -> Result<()> {
    let mut first = None;
    for (path, size) in files {
        ensure!(size > 0, "the sample `{path}` in `{written}` is an empty file");
        let kind = kind_of(path.as_str()).unwrap_or_default();
        let (first_kind, example) = *first.get_or_insert((kind, path));
        ensure!(
            kind == first_kind,
            "the calibration folder `{written}` mixes {first_kind} (`{example}`) with {kind} \
             (`{path}`); keep one kind"
        );
    }
    ensure!(
        first.is_some(),
        "the calibration folder `{written}` is empty of samples; put images (.jpg, .png, .bmp), \
         .npy or .npz files there that are like the model's real inputs"
    );
    Ok(())
}
