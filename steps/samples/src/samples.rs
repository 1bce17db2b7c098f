//! A dataset: a folder of samples or a list of them, as inputs by content.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::TreePath;
use mlkiln_graph::{Finished, Graph, Input, NodeRef};
use mlkiln_plan::Planner;

use crate::list;
use crate::location::Location;
use crate::text::{decode, sample_kind};

/// What a model is run on once.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The sample's path below the folder, or its line in the list.
    pub name: String,
    /// One file, or one for each of the model's inputs, with its extension in lower case.
    pub(crate) files: Vec<(&'static str, Input)>,
}

impl Sample {
    /// The sample that consists of `files`, which have these paths.
    pub fn new(files: Vec<(String, Input)>) -> Result<Self> {
        let name = files.iter().map(|(path, _)| path.as_str()).collect::<Vec<_>>().join(",");
        let typed = |(path, file): (String, Input)| {
            let kind = sample_kind(&path);
            Ok((kind.with_context(|| format!("`{path}` is no image, .npy or .npz file"))?.0, file))
        };
        Ok(Self { name, files: files.into_iter().map(typed).collect::<Result<_>>()? })
    }

    /// Whether it holds arrays, which reach a model without preprocessing.
    pub fn is_arrays(&self) -> bool {
        self.files.iter().all(|(extension, _)| ["npy", "npz"].contains(extension))
    }
}

/// At most `count` of `samples`, evenly spaced, so that a dataset in order of class gives many.
pub fn spread(samples: &[Sample], count: usize) -> Vec<Sample> {
    let count = count.min(samples.len());
    (0..count).map(|place| samples[place * samples.len() / count].clone()).collect()
}

/// The samples of a folder, in the order of their paths, or of a list, in its own. There is at
/// least one. Other files in a folder, and hidden ones, are no inputs.
#[derive(Clone)]
pub struct Samples {
    /// The folder or list, as the user wrote it.
    pub written: String,
    found: Found,
}

#[derive(Clone)]
enum Found {
    Known {
        samples: Arc<[Sample]>,
        is_list: bool,
    },
    /// A folder or list among the outputs of this node.
    Built(NodeRef, TreePath),
}

impl Samples {
    /// The samples at `location`, which may be another target's output.
    pub fn find(planner: &Planner, location: &Location<'_>) -> Result<Self> {
        let written = location.written.clone();
        let path = planner.file().resolve(&location.path);
        let is_folder = !location.is_built(planner) && path.is_dir();
        let samples = if is_folder {
            in_folder(planner, location, &path)?
        } else {
            match location.input(planner)? {
                Input::Output(node, path) => {
                    return Ok(Self { written, found: Found::Built(node, path) });
                }
                Input::Source(list) => {
                    let find = |name: &str| listed_file(planner, location, &path, name);
                    in_list(&written, list.size(), || list.read(), find)
                        .map_err(|error| location.problem(error))?
                }
            }
        };
        ensure_one_kind(&written, &samples).map_err(|error| location.problem(error))?;
        Ok(Self { written, found: Found::Known { samples: samples.into(), is_list: !is_folder } })
    }

    /// The samples, unless they have yet to be built.
    pub fn known(&self) -> Option<&[Sample]> {
        match &self.found {
            Found::Known { samples, .. } => Some(samples),
            Found::Built(..) => None,
        }
    }

    /// Has `add` add the node `id` as soon as the samples are known: now, or for another target's
    /// output, when that has been built. It also learns whether they come from a list.
    pub fn with_samples(
        &self,
        graph: &Graph,
        id: &str,
        add: impl Fn(&Graph, &[Sample], bool) -> Result<NodeRef> + Send + Sync + 'static,
    ) -> Result<NodeRef> {
        let written = self.written.clone();
        match self.found.clone() {
            Found::Known { samples, is_list } => add(graph, &samples, is_list),
            Found::Built(node, path) => Ok(graph.then(id, [node], move |graph, done| {
                let (samples, is_list) = among_outputs(done, &written, node, &path)?;
                ensure_one_kind(&written, &samples)?;
                add(graph, &samples, is_list)
            })),
        }
    }
}

fn in_folder(planner: &Planner, location: &Location<'_>, folder: &Path) -> Result<Vec<Sample>> {
    let Location { settings, key, written, .. } = location;
    let keep = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with('.') && (sample_kind(&name).is_some() || path.is_dir())
    };
    let mut samples = Vec::new();
    for (path, file) in planner.files().tree(folder, keep)? {
        planner.ensure_ordinary(settings, key, written, &folder.join(&path))?;
        ensure!(file.size() > 0, location.problem(empty_file(path.as_str(), written)));
        samples.push(Sample::new(vec![(path.to_string(), Input::Source(file))])?);
    }
    Ok(samples)
}

/// The samples of a list, where `find` gives the size and the input of a file that exists.
fn in_list(
    written: &str,
    size: u64,
    read: impl FnOnce() -> Result<Vec<u8>>,
    find: impl Fn(&str) -> Result<Option<(u64, Input)>>,
) -> Result<Vec<Sample>> {
    ensure!(
        sample_kind(written).is_none(),
        "`{written}` is a single sample; name a folder of them, or a text file that lists them"
    );
    let sample = |(number, paths): (usize, Vec<String>)| {
        let file = |path: String| {
            let (size, file) = find(&path)?.with_context(|| {
                format!("line {number} of `{written}` names `{path}`, which does not exist")
            })?;
            ensure!(size > 0, empty_file(&path, written));
            Ok((path, file))
        };
        Sample::new(paths.into_iter().map(file).collect::<Result<_>>()?)
    };
    list::parse(written, &decode(written, size, read)?)?.into_iter().map(sample).collect()
}

/// The file `name` of the user's `list`. It starts from the list's folder or from the project's,
/// since tpu_mlir takes it from wherever it is run.
fn listed_file(
    planner: &Planner,
    location: &Location<'_>,
    list: &Path,
    name: &str,
) -> Result<Option<(u64, Input)>> {
    let mut found = Vec::new();
    for path in [list.with_file_name("").join(name), planner.file().resolve(name)] {
        if path.is_file() {
            planner.ensure_ordinary(location.settings, location.key, name, &path)?;
            found.push(planner.files().file(&path)?);
        }
    }
    ensure!(
        found.iter().all(|file| file.digest() == found[0].digest()),
        "`{name}` in `{}` is one file beside the list, and another beside Build.toml; rename one",
        location.written
    );
    Ok(found.into_iter().next().map(|file| (file.size(), Input::Source(file))))
}

/// The samples of the folder or list `path` of `node`, and whether that is a list.
fn among_outputs(
    done: &Finished,
    written: &str,
    node: NodeRef,
    path: &TreePath,
) -> Result<(Vec<Sample>, bool)> {
    let outputs = done.outputs_within(node, path)?;
    if let Some(list) = outputs.get(path).filter(|content| content.size() > 0) {
        let folder = path.folders().next_back().map_or(String::new(), |name| format!("{name}/"));
        let find = |name: &str| {
            let candidates = [format!("{folder}{name}"), name.to_owned()];
            Ok(candidates.into_iter().find_map(|path| {
                let size = done.content(node, &path).ok()?.size();
                Some((size, Input::Output(node, TreePath::new(path).ok()?)))
            }))
        };
        return Ok((in_list(written, list.size(), || done.read(node, path.as_str()), find)?, true));
    }
    let mut samples = Vec::new();
    for (file, content) in outputs {
        let name = file.as_str()[path.as_str().len()..].trim_start_matches('/').to_owned();
        if sample_kind(&name).is_some() && !name.split('/').any(|part| part.starts_with('.')) {
            ensure!(content.size() > 0, empty_file(&name, written));
            samples.push(Sample::new(vec![(name, Input::Output(node, file))])?);
        }
    }
    Ok((samples, false))
}

fn empty_file(name: &str, written: &str) -> String {
    format!("the sample `{name}` in `{written}` is an empty file")
}

fn ensure_one_kind(written: &str, samples: &[Sample]) -> Result<()> {
    let paths = samples.iter().flat_map(|sample| sample.name.split(',').map(move |p| (p, sample)));
    let mut kinds = paths.filter_map(|(path, sample)| Some((sample_kind(path)?.1, &sample.name)));
    let Some((first_kind, example)) = kinds.next() else {
        bail!(
            "the dataset `{written}` is empty of samples; it needs images (.jpg, .png, .bmp), .npy \
             or .npz files that are like the model's real inputs"
        );
    };
    match kinds.find(|(kind, _)| *kind != first_kind) {
        Some((kind, name)) => bail!(
            "the dataset `{written}` mixes {first_kind} (`{example}`) with {kind} (`{name}`); keep \
             one kind"
        ),
        None => Ok(()),
    }
}
