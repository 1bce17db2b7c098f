//! Finds the files of an ONNX model, keys a node on them, and lays them out for a job.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};
use mlkiln_cache::{CacheKey, Digest, Source, Store, TreePath};
use mlkiln_exec::Job;
use mlkiln_graph::{Finished, Graph, Input, Node, NodeRef};
use mlkiln_hub::Spec;
use mlkiln_onnx::{Summary, check_start};
use mlkiln_plan::{Planner, Settings};

use crate::ends::checked_input;

/// The key of Build.toml that names the model.
const KEY: &str = "model";

/// The name of the model's file in a job. Its data files lie beside it under their own names.
const MODEL_FILE: &str = "model.onnx";

/// An ONNX model: the user's, one on the hub, or another target's output.
#[derive(Clone, Debug)]
pub struct OnnxModel {
    written: String,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Known(Arc<OnnxFiles>),
    /// An output of this node. Which data files it has is known only when it has been built.
    Built(NodeRef, TreePath),
}

/// An ONNX file that exists, with its external data files.
#[derive(Debug)]
pub struct OnnxFiles {
    model: Input,
    data: BTreeMap<TreePath, Input>,
    /// What the file says about itself.
    pub summary: Summary,
}

impl OnnxModel {
    /// The model that the key `model` names: a path, `out/NAME/FILE`, or
    /// `hf:ORG/NAME/FILE[@REVISION]`.
    pub fn find(planner: &Planner, settings: &Settings) -> Result<Self> {
        let written = settings.text(KEY).context("`model` is required")?;
        let place = match Spec::parse(written) {
            Some(spec) => {
                let spec = spec.map_err(|error| settings.problem(KEY, error))?;
                Place::Known(Arc::new(on_hub(planner, settings, &spec)?))
            }
            None => in_project(planner, settings, written)?,
        };
        Ok(Self { written: written.to_owned(), place })
    }

    /// The model that is the output `path` of `node`. Messages call it `written`.
    pub(crate) fn built(written: &str, node: NodeRef, path: TreePath) -> Self {
        Self { written: written.to_owned(), place: Place::Built(node, path) }
    }

    /// What the file says about itself, unless it has yet to be built.
    pub fn summary(&self) -> Option<&Summary> {
        match &self.place {
            Place::Known(files) => Some(&files.summary),
            Place::Built(..) => None,
        }
    }

    /// Has `add` add the node `id` as soon as the model's files are known: now, or for another
    /// target's output, when that has been built.
    pub fn with_files(
        &self,
        graph: &Graph,
        id: &str,
        add: impl Fn(&Graph, Arc<OnnxFiles>) -> Result<NodeRef> + Send + Sync + 'static,
    ) -> Result<NodeRef> {
        let written = self.written.clone();
        match self.place.clone() {
            Place::Known(files) => add(graph, files),
            Place::Built(producer, path) => Ok(graph.then(id, [producer], move |graph, done| {
                add(graph, Arc::new(from_outputs(done, &written, producer, &path)?))
            })),
        }
    }
}

impl OnnxFiles {
    /// Where [`stage`](Self::stage) puts the model in a job's folder.
    pub const STAGED: &str = "onnx/model.onnx";

    /// Keys `node` on the model and its data.
    pub fn declare(&self, node: Node) -> Node {
        let add = |node: Node, label: String, file: &Input| match file {
            Input::Source(source) => node.source(label, source),
            Input::Output(..) => node.input(label, file),
        };
        let node = add(node, "model".to_owned(), &self.model);
        self.data.iter().fold(node, |node, (path, file)| add(node, format!("data {path}"), file))
    }

    /// Puts the files into `job`, for a node that [declared](Self::declare) them.
    pub fn stage(&self, done: &Finished, job: &mut Job<'_>) -> Result<()> {
        job.input(Self::STAGED, done.stage(&self.model)?)?;
        for (name, file) in &self.data {
            job.input(&beside(Self::STAGED, name), done.stage(file)?)?;
        }
        Ok(())
    }
}

fn in_project(planner: &Planner, settings: &Settings, written: &str) -> Result<Place> {
    let input = checked_input(planner, settings, KEY, written, |ends| {
        check_start(&ends.start, ends.size).map_err(|error| unreadable(written, error))
    })?;
    let model = match input {
        Input::Output(node, path) => return Ok(Place::Built(node, path)),
        Input::Source(model) => model,
    };
    let path = planner.file().resolve(written);
    let files = from_sources(planner.store(), written, model, |name| {
        let path = path.with_file_name(name.as_str());
        planner.ensure_ordinary(settings, KEY, written, &path)?;
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            _ => planner.files().file(&path).map(Some),
        }
    })?;
    Ok(Place::Known(Arc::new(files)))
}

fn on_hub(planner: &Planner, settings: &Settings, spec: &Spec) -> Result<OnnxFiles> {
    let file = spec.path().ok_or_else(|| {
        let problem = settings.problem(KEY, format_args!("`{spec}` names no file"));
        problem.help("write hf:ORG/NAME/FILE.onnx, and then @REVISION if you like")
    })?;
    let snapshot = mlkiln_hub::snapshot(planner, spec)?;
    planner.note(&["revision"], &*snapshot.commit);
    let source = |path: &str| {
        let Some(file) = snapshot.file(path) else { return Ok(None) };
        let hash = || Ok(planner.files().file(&file.fetch()?)?.blob());
        let key = CacheKey::of("hub file", &(crate::logic::ONNX_INPUT, file.id()));
        let blob = planner.store().memo(key, hash)?;
        anyhow::Ok(Some(Source::pinned(file.clone(), 0, blob)))
    };
    let model = source(file)?.ok_or_else(|| {
        let names = snapshot.files.iter().map(|file| file.name.as_str());
        let problem =
            settings.problem(KEY, format_args!("{} has no file `{file}`", spec.without_path()));
        problem.suggest(file, names.filter(|name| name.ends_with(".onnx")))
    })?;
    from_sources(planner.store(), &spec.to_string(), model, |data| source(&beside(file, data)))
}

/// The files of `model`, where `find` gives the data file of a name, if it exists.
fn from_sources(
    store: &Store,
    written: &str,
    model: Source,
    find: impl Fn(&TreePath) -> Result<Option<Source>>,
) -> Result<OnnxFiles> {
    let summary = summarise(store, written, model.digest(), || model.read())?;
    let data = data_files(written, &summary, |name| {
        Ok(find(name)?.map(|source| (source.size(), Input::Source(source))))
    })?;
    Ok(OnnxFiles { model: Input::Source(model), data, summary })
}

/// The files of the model that is the output `path` of `producer`.
fn from_outputs(
    done: &Finished,
    written: &str,
    producer: NodeRef,
    path: &TreePath,
) -> Result<OnnxFiles> {
    let content = done.content(producer, path.as_str())?;
    let read = || done.store().read_content(content);
    let summary = summarise(done.store(), written, content.digest(), read)?;
    let data = data_files(written, &summary, |name| {
        let path = TreePath::new(beside(path.as_str(), name))?;
        let found = done.content(producer, path.as_str()).ok();
        Ok(found.map(|content| (content.size(), Input::Output(producer, path))))
    })?;
    Ok(OnnxFiles { model: Input::Output(producer, path.clone()), data, summary })
}

/// The summary of the file with this digest, which is read only the first time.
fn summarise(
    store: &Store,
    written: &str,
    digest: Digest,
    read: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Summary> {
    let key = CacheKey::of("onnx summary", &(mlkiln_onnx::logic::ALL, digest));
    store.memo(key, || Summary::read(&read()?).map_err(|error| unreadable(written, error)))
}

fn unreadable(written: &str, why: Error) -> Error {
    anyhow!("cannot read the ONNX model `{written}`: {why}\nexport or download it again")
}

/// The data files that `summary` names. `find` gives the size and the input of one that exists.
fn data_files(
    written: &str,
    summary: &Summary,
    find: impl Fn(&TreePath) -> Result<Option<(u64, Input)>>,
) -> Result<BTreeMap<TreePath, Input>> {
    let mut files = BTreeMap::new();
    for (location, &least) in &summary.data_files {
        let name = TreePath::new(location).ok().with_context(|| {
            format!(
                "`{written}` keeps weights in `{location}`, which is outside the model's folder\n\
                 export it again with its data beside it"
            )
        })?;
        ensure!(name.as_str() != MODEL_FILE, "`{written}` names a data file `{name}`; rename that");
        let (size, file) = find(&name)?.with_context(|| {
            format!(
                "`{written}` keeps weights in the external data file `{name}`, which is missing\n\
                 put it beside the model"
            )
        })?;
        ensure!(
            size >= least,
            "`{name}`, an external data file of `{written}`, is cut short: it has {size} bytes of \
             at least {least}\nexport or download it again"
        );
        files.insert(name, file);
    }
    Ok(files)
}

/// The path of `name` in the folder of `file`.
fn beside(file: &str, name: &TreePath) -> String {
    format!("{}{name}", &file[..file.rfind('/').map_or(0, |slash| slash + 1)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_outside_the_folder_is_refused() {
        for location in ["../w.bin", "/w.bin"] {
            let data = [(location.to_owned(), 4)].into();
            let summary = Summary { data_files: data, ..Summary::default() };
            let error = data_files("m.onnx", &summary, |_| Ok(None)).unwrap_err();
            assert!(error.to_string().contains("outside the model's folder"), "{error}");
        }
    }
}
