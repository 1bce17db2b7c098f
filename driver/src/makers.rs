//! Which build made a file, looked up by the file's content.
//!
//! A delivery leaves a small entry in the cache for each of its files, under the digest of the
//! file's bytes. The entries travel to a shared cache like any result. No build depends on them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::Result;
use mlkiln_cache::{CacheKey, Record, Store, Tree, TreePath};
use mlkiln_graph::Status;
use mlkiln_plan::Ingredients;
use mlkiln_plan::manifest::{Manifest, Origin, Output, Outputs};
use serde::{Deserialize, Serialize};

use crate::git;
use crate::project::Project;

/// How many files of one folder get an entry: the largest. Each costs a request to a shared cache.
const MAX_FILES: usize = 100;

/// How many builds an entry tells of: the latest. Variants often deliver one tokenizer.
const MAX_MAKERS: usize = 16;

/// A build that delivered a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Maker {
    /// The target's name.
    pub target: String,
    /// The file's path among the target's outputs.
    pub path: TreePath,
    /// The target's kind, settings and provenance.
    #[serde(flatten)]
    pub origin: Origin,
    /// The targets with a provenance that it was made from.
    pub upstream: BTreeMap<String, Origin>,
    /// The git commit of the project, with `-dirty` if tracked files had been changed.
    pub commit: Option<String>,
}

impl Maker {
    /// The maker of the output `path` of a folder with this `manifest`.
    pub fn of(manifest: &Manifest, path: &TreePath, commit: Option<String>) -> Self {
        let Manifest { target, kind, settings, provenance, upstream, .. } = manifest;
        let origin = Origin {
            kind: kind.clone(),
            settings: settings.clone(),
            provenance: provenance.clone(),
        };
        let upstream = upstream.iter().filter(|(_, origin)| !origin.provenance.is_empty());
        let upstream = upstream.map(|(name, origin)| (name.clone(), origin.clone())).collect();
        Self { target: target.clone(), path: path.clone(), origin, upstream, commit }
    }

    /// Whether both tell of the same build, at whatever commit.
    fn is_like(&self, other: &Self) -> bool {
        (&self.target, &self.path, &self.origin, &self.upstream)
            == (&other.target, &other.path, &other.origin, &other.upstream)
    }
}

/// The builds that delivered `file`, the latest first, as this cache or the shared one knows them.
pub fn makers_of(store: &Store, file: Output) -> Result<Vec<Maker>> {
    let mut makers = known_here(store, key_of(file));
    if let Some(remote) = store.remote() {
        let shared: Vec<Maker> =
            remote.record(key_of(file))?.and_then(|it| it.facts().ok()).unwrap_or_default();
        // The shared cache hears from the build that did the work, so its commit is the first.
        makers.retain(|own| !shared.iter().any(|other| other.is_like(own)));
        makers.extend(shared);
    }
    Ok(makers)
}

/// The key of the entry for `file`.
pub(crate) fn key_of(file: Output) -> CacheKey {
    CacheKey::of("makers", &file)
}

fn known_here(store: &Store, key: CacheKey) -> Vec<Maker> {
    store.local_record(key).ok().and_then(|record| record.facts().ok()).unwrap_or_default()
}

/// Writes the entries of one build.
pub(crate) struct Makers<'a> {
    project: &'a Project,
    commit: OnceLock<Option<String>>,
}

impl<'a> Makers<'a> {
    pub(crate) fn of(project: &'a Project) -> Self {
        Self { project, commit: OnceLock::new() }
    }

    /// Notes that `ingredients` made the delivered `files`, which are those of `tree`. If the
    /// folder was as before and nothing ran, the entries are only offered to the shared cache.
    pub(crate) fn note(
        &self,
        ingredients: &Ingredients<'_>,
        tree: &Tree,
        files: &[(&TreePath, Output)],
        is_new: bool,
    ) -> Result<()> {
        let store = self.project.store();
        let has_run = ingredients.visits.iter().any(|visit| visit.status == Status::Ran);
        if !is_new && !has_run && store.remote().is_none() {
            return Ok(());
        }
        let mut largest: Vec<_> = files.iter().filter(|(_, file)| file.size > 0).collect();
        largest.sort_by_key(|(_, file)| std::cmp::Reverse(file.size));
        let manifest = OnceLock::new();
        for &(path, file) in largest.into_iter().take(MAX_FILES) {
            store.remember_digest_of_bytes(&tree[path], file.blake3)?;
            let key = key_of(file);
            let mut makers = known_here(store, key);
            if is_new || has_run || makers.is_empty() {
                let manifest = manifest.get_or_init(|| ingredients.manifest(Outputs::new()));
                let mut maker = Maker::of(manifest, path, None);
                if !makers.iter().any(|known| known.is_like(&maker)) {
                    let root = self.project.planner.root();
                    maker.commit = self.commit.get_or_init(|| git::describe_head(root)).clone();
                    makers.insert(0, maker);
                    makers.truncate(MAX_MAKERS);
                    let record =
                        Record { facts: serde_json::to_value(makers)?, ..Record::default() };
                    let put = if has_run { Store::put_record } else { Store::put_local_record };
                    put(store, key, &record)?;
                }
            }
            // This counts it among the project's uses, and offers it to the shared cache.
            store.recall::<serde::de::IgnoredAny>(key)?;
        }
        Ok(())
    }
}
