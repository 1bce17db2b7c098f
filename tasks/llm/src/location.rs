//! Where a target's model, its adapter, its vision half and its reference are.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::{Mode, Tree};
use mlkiln_graph::{Finished, NodeRef};
use mlkiln_hub::Spec;
use mlkiln_plan::{Place, Planner, Settings};
use parking_lot::Mutex;

use crate::checkpoint::directory::{Directory, PinnedFile};
use crate::checkpoint::stored;

/// The keys that name a location.
const KEYS: [&str; 4] = ["model", "adapter", "mmproj", "reference"];

/// What one of these keys names: a folder, or a GGUF file.
pub struct Location {
    /// The key's value.
    pub written: String,
    /// The folder, or that of the GGUF file.
    pub directory: Directory,
    /// The name of the GGUF file.
    pub gguf: Option<String>,
    /// The commit that is pinned, if it is on the hub.
    pub revision: Option<String>,
}

/// Finds the locations of one target.
#[derive(Clone, Copy)]
pub struct Finder<'a> {
    pub planner: &'a Planner,
    pub settings: &'a Settings,
}

/// The outputs of each of the [producers](Finder::producers) that has finished.
type Produced = Mutex<BTreeMap<NodeRef, Tree>>;

impl Finder<'_> {
    /// The nodes of the targets whose outputs the keys name. Whatever they name on the hub is pinned.
    pub fn producers(self) -> Result<Vec<NodeRef>> {
        let mut nodes = Vec::new();
        for key in KEYS {
            let Some(written) = self.settings.text(key) else { continue };
            if mlkiln_plan::is_on_hub(written) {
                self.find(key)?;
            } else if let Place::Output { target, inside } = self.planner.place_of(written) {
                nodes.push(self.planner.output_of(
                    self.settings,
                    key,
                    written,
                    target,
                    inside.as_ref(),
                )?);
            }
        }
        Ok(nodes)
    }

    /// Keeps the outputs of one of the [`producers`](Self::producers) for [`find`](Self::find).
    pub fn note_outputs(self, producer: NodeRef, done: &Finished) -> Result<()> {
        let outputs = done.record(producer)?.outputs.clone();
        self.produced()?.lock().insert(producer, outputs);
        Ok(())
    }

    fn produced(self) -> Result<Arc<Produced>> {
        self.planner.shared("", || Ok(Produced::default()))
    }

    /// What `key` names, if it is set. A command that builds nothing knows no target's outputs, and
    /// is shown those that were delivered last.
    pub fn find(self, key: &str) -> Result<Option<Location>> {
        let Self { planner, settings } = self;
        let Some(written) = settings.text(key) else { return Ok(None) };
        if let Some(spec) = Spec::parse(written) {
            let spec = spec.map_err(|error| settings.problem(key, format_args!("{error:#}")))?;
            let snapshot = mlkiln_hub::snapshot(planner, &spec)?;
            let files = snapshot.files.iter().map(|file| {
                (
                    file.name.clone(),
                    PinnedFile { id: file.id(), size: file.size, origin: file.clone() },
                )
            });
            let location = self.among(key, written, files.collect(), spec.path().unwrap_or(""))?;
            return Ok(Some(Location { revision: Some(snapshot.commit.clone()), ..location }));
        }
        let Place::Output { target, inside } = planner.place_of(written) else {
            let location = self.local(key, written, &planner.path(settings, key, written)?)?;
            self.refuse_delivered_files(key, &location)?;
            return Ok(Some(location));
        };
        let root = planner.plan_of(target).map(|plan| plan.root);
        let produced = self.produced()?.lock().clone();
        let Some(outputs) = root.and_then(|root| produced.get(&root)) else {
            let path = planner.file().resolve(written);
            if !path.exists() {
                let producer = planner.file().targets()[target].name();
                let problem = settings.problem(key, format_args!("`{written}` is not built yet"));
                bail!(problem.help(format_args!("run `mlkiln build {producer}`")));
            }
            return self.local(key, written, &path).map(Some);
        };
        let files = outputs.iter().filter(|file| file.1.mode != Mode::Folder);
        let files = files.map(|(path, content)| {
            (path.to_string(), stored::output(planner.store(), content.clone()))
        });
        self.among(key, written, files.collect(), inside.as_ref().map_or("", |path| path.as_str()))
            .map(Some)
    }

    /// The folder or GGUF file at `path` among pinned `files`.
    fn among(
        self,
        key: &str,
        written: &str,
        files: BTreeMap<String, PinnedFile>,
        path: &str,
    ) -> Result<Location> {
        let (folder, gguf) = match path.rsplit_once('/').unwrap_or(("", path)) {
            _ if !files.contains_key(path) => (path, None),
            (folder, file) if is_gguf(file) => (folder, Some(file.to_owned())),
            _ => bail!(self.no_model(key, written)),
        };
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let below = |(path, file): (&String, &PinnedFile)| {
            Some((path.strip_prefix(&prefix)?.to_owned(), file.clone()))
        };
        let within: BTreeMap<_, _> = files.iter().filter_map(below).collect();
        if within.is_empty() && !path.is_empty() {
            let models = files.keys().filter_map(|path| match is_gguf(path) {
                true => Some(path.as_str()),
                false => path.strip_suffix("config.json")?.rsplit_once('/').map(|split| split.0),
            });
            let problem = self.settings.problem(key, format_args!("`{written}` does not exist"));
            bail!(problem.suggest(path, models));
        }
        let name = if gguf.is_some() { folder_of(written) } else { written };
        let directory = Directory::pinned(self.planner, name, within);
        Ok(Location { written: written.to_owned(), directory, gguf, revision: None })
    }

    fn local(self, key: &str, written: &str, path: &Path) -> Result<Location> {
        let Self { planner, settings } = self;
        let (name, folder, gguf) = match (std::fs::metadata(path), path.parent(), path.file_name())
        {
            (Ok(found), ..) if found.is_dir() => (written, path, None),
            (Ok(_), Some(folder), Some(file)) if is_gguf(written) => {
                (folder_of(written), folder, Some(file.to_string_lossy().into_owned()))
            }
            (Ok(_), ..) => bail!(self.no_model(key, written)),
            (Err(error), ..) => {
                let problem = planner.missing(settings, key, written, &error);
                let on_hub =
                    !written.starts_with(['.', '~', '/']) && written.matches('/').count() == 1;
                if on_hub && !path.parent().is_some_and(Path::exists) {
                    bail!(problem.help(format_args!(
                        "for a model on the Hugging Face hub, write \"hf:{written}\""
                    )));
                }
                bail!(problem)
            }
        };
        let directory = Directory::local(planner, name, folder)?;
        Ok(Location { written: written.to_owned(), directory, gguf, revision: None })
    }

    /// Refuses a file of a local `location` that is read, and is a link into a delivered folder.
    fn refuse_delivered_files(self, key: &str, location: &Location) -> Result<()> {
        let Self { planner, settings } = self;
        let Location { written, directory, gguf, .. } = location;
        let mut folder = planner.file().resolve(written);
        if gguf.is_some() {
            folder.pop();
        }
        let parts = gguf.as_deref().map(mlkiln_gguf::split::parts);
        let is_read = |file: &&String| match &parts {
            Some(parts) => parts.contains(file),
            None => {
                [".safetensors", ".bin", ".json", ".py"].iter().any(|end| file.ends_with(end))
                    || mlkiln_checkpoint::runtime_files::is_needed(file)
            }
        };
        for file in directory.paths.iter().filter(is_read) {
            planner.ensure_ordinary(settings, key, written, &folder.join(file))?;
        }
        Ok(())
    }

    fn no_model(self, key: &str, written: &str) -> mlkiln_plan::Problem {
        let message = format_args!("`{written}` is neither a folder nor a .gguf file");
        self.settings
            .problem(key, message)
            .help("name the folder that holds the settings and the weights")
    }
}

fn is_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}

/// A written path without its file's name, and without a revision on the hub.
fn folder_of(written: &str) -> &str {
    let path = if mlkiln_plan::is_on_hub(written) {
        written.split('@').next().unwrap_or(written)
    } else {
        written
    };
    path.rsplit_once('/').map_or("", |split| split.0)
}
