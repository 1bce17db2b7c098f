//! A revision of a model, resolved once and pinned in Build.lock.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mlkiln_cache::Store;
use mlkiln_plan::{Lock, Planner, Problem};
use serde::{Deserialize, Serialize};

use crate::client::Client;
use crate::environment::Environment;
use crate::file::{HubFile, Origin};
use crate::hub::{Hub, Words};
use crate::listing::ListedFile;
use crate::repository::Repository;
use crate::retry::Unreachable;
use crate::spec::{Spec, is_hex};

const SECTION: &str = "model";

/// The files of one commit.
pub struct Snapshot {
    /// `ORG/NAME`.
    pub repo: String,
    /// The commit.
    pub commit: String,
    /// The commit's files, sorted by name.
    pub files: Vec<Arc<HubFile>>,
    dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Pin {
    commit: String,
    /// Empty if the pin was made offline: the cache may hold only some of a commit's files.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    files: BTreeMap<String, String>,
}

impl Snapshot {
    /// The file with this path.
    pub fn file(&self, name: &str) -> Option<&Arc<HubFile>> {
        self.files.iter().find(|file| file.name == name)
    }

    /// The files below `folder`, under their paths from there.
    pub fn below(&self, folder: &str) -> Snapshot {
        let files = self.files.iter().filter_map(|file| file.below(folder)).map(Arc::new).collect();
        let dir = self.dir.join(folder);
        Snapshot { repo: self.repo.clone(), commit: self.commit.clone(), files, dir }
    }

    /// Where fetched files appear. It may lack the others, and may hold unchecked ones.
    pub fn dir(&self) -> PathBuf {
        self.dir.clone()
    }
}

/// The whole revision that Build.lock pins for `spec`. The hub is asked only if there is no pin yet.
/// The commit joins the provenance of the target that is being planned.
pub fn snapshot(planner: &Planner, spec: &Spec) -> Result<Arc<Snapshot>> {
    planner.shared(&pin_name(spec), || {
        let client = client(planner, spec)?;
        let snapshot = open(&spec.without_path(), planner.lock(), planner.store(), client)?;
        planner.note(&["revisions", &pin_name(spec)], &*snapshot.commit);
        Ok(snapshot)
    })
}

fn open(spec: &Spec, lock: &Lock, store: &Store, client: Arc<Client>) -> Result<Snapshot> {
    let name = pin_name(spec);
    let repo = spec.repo();
    let repository = Repository::new(&client.env, spec);
    let mut asked = false;
    let pin = lock.pin(SECTION, &name, || {
        asked = true;
        resolve_or_recall(spec, &client, &repository)
            .with_context(|| format!("cannot look up {spec}"))
    })?;
    let damaged = |cause: String| {
        Problem::new(format_args!("Build.lock is damaged at the model `{name}`: {cause}"))
            .help("restore it from version control, or run `mlkiln update`")
    };
    if !is_hex(&pin.commit, 40) {
        bail!(damaged("a commit is 40 hex digits".to_owned()));
    }
    let mut entries = if !pin.files.is_empty() {
        let entries = pin.files.iter().map(|(name, pin)| ListedFile::from_pin(name, pin));
        entries.collect::<Result<_>>().map_err(|error| damaged(error.to_string()))?
    } else if asked || client.env.offline {
        let cached = repository.cached_files(&pin.commit);
        cached.with_context(|| format!("cannot list {spec}: {}", spec.hub.not_cached()))?
    } else {
        let entries =
            client.files(repo, &pin.commit).with_context(|| format!("cannot list {spec}"))?;
        // Under --locked the commit is pin enough.
        lock.set(SECTION, &name, &Pin::new(pin.commit.clone(), &entries)).ok();
        entries
    };
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    let commit = pin.commit;
    let label = spec.to_string();
    let dir = repository.snapshot(&commit);
    let origin = Arc::new(Origin {
        client,
        store: store.clone(),
        repository,
        commit: commit.clone(),
        label,
    });
    let files = entries.into_iter().map(|entry| Arc::new(HubFile::new(entry, origin.clone())));
    Ok(Snapshot { repo: repo.to_owned(), commit, files: files.collect(), dir })
}

/// Asks the hub, or if that is impossible, the user's cache.
fn resolve_or_recall(spec: &Spec, client: &Client, repository: &Repository) -> Result<Pin> {
    let error = match resolve(spec, client, repository) {
        Err(error) if client.env.offline || error.is::<Unreachable>() => error,
        result => return result,
    };
    let Words { name: hub, offline_variable, .. } = spec.hub.words();
    let Some(commit) = repository.cached_commit(spec.revision()) else {
        let Some(folder) = repository.copy_without_commit() else { return Err(error) };
        let cause = match client.env.offline {
            true => format!("{offline_variable} is set"),
            false => error.to_string(),
        };
        bail!(
            "{cause}, and the copy that {hub}'s client made has no commit to pin; to build that \
             copy, name its folder, {}",
            folder.display()
        );
    };
    if !client.env.offline {
        // A branch or a tag may have moved since it was cached.
        anyhow::ensure!(
            commit == spec.revision(),
            "{error}; to take {spec} as the {hub} cache has it, at {commit:.12}, set \
             {offline_variable}=1"
        );
        mlkiln_exec::warn(format_args!("{error}; using the copy of {spec} in the {hub} cache"));
    }
    Ok(Pin::new(commit, &[]))
}

fn client(planner: &Planner, spec: &Spec) -> Result<Arc<Client>> {
    planner.shared(spec.prefix(), || Ok(Client::new(Environment::read(spec.hub)?)))
}

fn resolve(spec: &Spec, client: &Client, repository: &Repository) -> Result<Pin> {
    let (commit, entries) = client.revision(spec.repo(), spec.revision())?;
    // A cache that can only be read still serves this build.
    if let Err(error) = repository.move_ref(spec.revision(), &commit, &entries)
        && repository.cached_commit(spec.revision()).is_some_and(|old| old != commit)
    {
        mlkiln_exec::warn(format_args!("{error:#}; offline, {spec} still names an older commit"));
    }
    mlkiln_exec::status("Locking", format_args!("{spec} at {commit:.12}"));
    Ok(Pin::new(commit, &entries))
}

/// Pins anew each model of the project that `chosen` accepts, and drops pins that nothing uses.
/// Gives the names of all its models. A dry run leaves the hubs' caches as they are.
pub fn update(
    planner: &Planner,
    chosen: impl Fn(&str) -> bool,
    dry_run: bool,
) -> Result<Vec<String>> {
    let lock = planner.lock();
    let mut specs = BTreeSet::new();
    for target in planner.file().targets() {
        for (key, written) in target.settings.paths() {
            if let Some(spec) = Spec::parse(written) {
                if written.contains("${") {
                    target.ensure_filled_in()?;
                }
                let problem = |error| target.settings.item_problem(key, written, error);
                specs.insert(spec.map_err(problem)?.without_path());
            }
        }
    }
    for spec in specs.iter().filter(|spec| chosen(spec.repo())) {
        let client = client(planner, spec)?;
        let variable = spec.hub.words().offline_variable;
        anyhow::ensure!(!client.env.offline, "cannot update {spec}: {variable} is set");
        let repository = Repository::new(&client.env, spec);
        let pin = match dry_run {
            true => client
                .revision(spec.repo(), spec.revision())
                .map(|(commit, entries)| Pin::new(commit, &entries)),
            false => resolve(spec, &client, &repository),
        };
        let pin = pin.with_context(|| format!("cannot update {spec}"))?;
        match lock.get::<Pin>(SECTION, &pin_name(spec)).ok().flatten() {
            Some(old) if old.commit != pin.commit => mlkiln_exec::status(
                "Updating",
                format_args!("{spec} {:.12} -> {:.12}", old.commit, pin.commit),
            ),
            None if dry_run => {
                mlkiln_exec::status("Locking", format_args!("{spec} at {:.12}", pin.commit));
            }
            _ => {}
        }
        lock.set(SECTION, &pin_name(spec), &pin)?;
    }
    let used: Vec<_> = specs.iter().map(pin_name).collect();
    for name in lock.names(SECTION).into_iter().filter(|name| !used.contains(name)) {
        let repo = name.split('@').next().unwrap_or_default();
        if chosen(mlkiln_plan::strip_hub_prefix(repo).unwrap_or(repo)) {
            mlkiln_exec::status("Removing", &name);
            lock.remove(SECTION, &name)?;
        }
    }
    Ok(specs.iter().map(|spec| spec.repo().to_owned()).collect())
}

impl Pin {
    fn new(commit: String, entries: &[ListedFile]) -> Pin {
        Pin {
            commit,
            files: entries.iter().map(|entry| (entry.name.clone(), entry.pin())).collect(),
        }
    }
}

/// The name of a pin in Build.lock. One without a prefix is of Hugging Face.
fn pin_name(spec: &Spec) -> String {
    let prefix = if spec.hub == Hub::HuggingFace { "" } else { spec.prefix() };
    format!("{prefix}{}@{}", spec.repo(), spec.revision())
}
