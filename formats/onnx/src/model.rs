//! Finds a model's files, keys a node on them, and lays them out for a job.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow, ensure};
use mlkiln_cache::{CacheKey, Source, Store, TreePath};
use mlkiln_exec::Job;
use mlkiln_graph::{Finished, Input, Node, NodeRef};
use mlkiln_hub::Spec;
use mlkiln_plan::{Planner, Settings};

use crate::Summary;

/// The model's name in a job's folder. Its data files lie beside it under their own names.
pub const MODEL_FILE: &str = "model.onnx";

/// Protobuf's limit, beyond which weights must be external.
const MAX_SIZE: u64 = 1 << 31;

/// An ONNX file with its external data: the user's, one on the hub, or another target's output.
#[derive(Clone, Debug)]
pub struct OnnxModel {
    written: String,
    files: Files,
}

#[derive(Clone, Debug)]
enum Files {
    Known { model: Source, data: BTreeMap<TreePath, Source>, summary: Summary },
    Built(NodeRef, TreePath),
}

impl OnnxModel {
    /// The model that `key` names: a path, `out/NAME/FILE`, or `hf:ORG/NAME/FILE[@REVISION]`.
    pub fn find(planner: &Planner, settings: &Settings, key: &str) -> Result<Self> {
        let written = settings.text(key).with_context(|| format!("`{key}` is not set"))?;
        let files = match written.strip_prefix("hf:") {
            Some(name) => on_hub(planner, settings, key, name)?,
            None => match planner.input(settings, key, written)? {
                Input::Output(node, path) => Files::Built(node, path),
                Input::Source(model) => {
                    let path = planner.file().resolve(written);
                    known(planner.store(), written, model, |name| {
                        let path = path.with_file_name(name.as_str());
                        match path.metadata() {
                            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                            _ => planner.files().file(&path).map(Some),
                        }
                    })?
                }
            },
        };
        Ok(Self { written: written.to_owned(), files })
    }

    /// What the file says about itself, unless it has yet to be built.
    pub fn summary(&self) -> Option<&Summary> {
        match &self.files {
            Files::Known { summary, .. } => Some(summary),
            Files::Built(..) => None,
        }
    }

    /// Keys `node` on the model and its data.
    pub fn declare(&self, node: Node) -> Node {
        match &self.files {
            Files::Known { model, data, .. } => {
                let add = |node: Node, (path, source)| node.source(format!("data {path}"), source);
                data.iter().fold(node.source("model", model), add)
            }
            // Which of the outputs are its data is not known yet.
            Files::Built(producer, path) => {
                node.setting("model", path).result_of("model", *producer)
            }
        }
    }

    /// Puts the model into `job` as `FOLDER/model.onnx`, for a node that [declared](Self::declare) it.
    pub fn stage(&self, done: &Finished, job: &mut Job<'_>, folder: &str) -> Result<Summary> {
        let mut add = |name: &str, input: Input| {
            job.input(&format!("{folder}/{name}"), done.stage(&input)?).map(drop)
        };
        match &self.files {
            Files::Known { model, data, summary } => {
                add(MODEL_FILE, Input::Source(model.clone()))?;
                for (name, source) in data {
                    add(name.as_str(), Input::Source(source.clone()))?;
                }
                Ok(summary.clone())
            }
            Files::Built(node, path) => {
                let summary = read(&self.written, &done.read(*node, path.as_str())?)?;
                add(MODEL_FILE, Input::Output(*node, path.clone()))?;
                for (name, &least) in &summary.data_files {
                    let beside = beside(path.as_str(), name);
                    let size = done.content(*node, &beside).ok().map(|content| content.size());
                    check_data(&self.written, name, size, least)?;
                    add(name.as_str(), Input::Output(*node, TreePath::new(beside)?))?;
                }
                Ok(summary)
            }
        }
    }
}

fn on_hub(planner: &Planner, settings: &Settings, key: &str, name: &str) -> Result<Files> {
    let (path, revision) = name.split_at(name.find('@').unwrap_or(name.len()));
    let [owner, repo, file] = path.splitn(3, '/').collect::<Vec<_>>()[..] else {
        let problem = settings.problem(key, format_args!("`hf:{name}` names no file"));
        return Err(problem
            .help("write hf:ORG/NAME/FILE.onnx, and then @REVISION if you like")
            .into());
    };
    let spec =
        Spec::parse(&format!("hf:{owner}/{repo}{revision}")).context("it starts with hf:")?;
    let spec = spec.map_err(|error| settings.problem(key, error))?;
    let snapshot = mlkiln_hub::snapshot(planner, &spec)?;
    let source = |path: &str| {
        let Some(file) = snapshot.file(path) else { return Ok(None) };
        let hash = || Ok(planner.files().file(&file.fetch()?)?.blob());
        let blob = planner.store().memo(CacheKey::of("hub file 1", &file.id()), hash)?;
        anyhow::Ok(Some(Source::pinned(file.clone(), 0, blob)))
    };
    let model = source(file)?.ok_or_else(|| {
        let names = snapshot.files.iter().map(|file| file.name.as_str());
        let problem = settings.problem(key, format_args!("{spec} has no file `{file}`"));
        problem.suggest(file, names.filter(|name| name.ends_with(".onnx")))
    })?;
    known(planner.store(), &format!("hf:{name}"), model, |data| source(&beside(file, data)))
}

fn known(
    store: &Store,
    written: &str,
    model: Source,
    find: impl Fn(&TreePath) -> Result<Option<Source>>,
) -> Result<Files> {
    ensure!(model.size() < MAX_SIZE, "`{written}` is no ONNX model: none can be over 2 GB");
    let key = CacheKey::of("onnx summary 1", &model.digest());
    let summary = store.memo(key, || read(written, &model.read()?))?;
    let mut data = BTreeMap::new();
    for (name, &least) in &summary.data_files {
        let source = find(name)?;
        check_data(written, name, source.as_ref().map(Source::size), least)?;
        data.extend(source.map(|source| (name.clone(), source)));
    }
    Ok(Files::Known { model, data, summary })
}

fn read(written: &str, bytes: &[u8]) -> Result<Summary> {
    Summary::read(bytes).map_err(|error| {
        anyhow!("cannot read the ONNX model `{written}`: {error}\nexport or download it again")
    })
}

fn check_data(written: &str, name: &TreePath, size: Option<u64>, least: u64) -> Result<()> {
    ensure!(name.as_str() != MODEL_FILE, "`{written}` names a data file `{name}`; rename that");
    let size = size.with_context(|| {
        format!(
            "`{written}` keeps weights in the external data file `{name}`, which is missing\n\
             put it beside the model"
        )
    })?;
    ensure!(
        size >= least,
        "`{name}`, an external data file of `{written}`, is cut short: it has {size} bytes of at \
         least {least}\nexport or download it again"
    );
    Ok(())
}

/// The path of `name` in the folder of `file`.
fn beside(file: &str, name: &TreePath) -> String {
    format!("{}{name}", &file[..file.rfind('/').map_or(0, |slash| slash + 1)])
}
