//! The deliveries of one build.
//!
//! A folder is delivered as soon as its files are made, with a manifest that holds their sizes and
//! digests. Which nodes count for it is known only when the build ends, so the rest of the manifest
//! follows then, unless another build has taken the folder over.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mlkiln_cache::{Digest, Mode, Store, Tree, TreePath, ensure_space};
use mlkiln_plan::manifest::{Manifest, Output, Outputs};
use mlkiln_plan::{Ingredients, MANIFEST};

use super::change::{Change, withdraw};
use super::out_folder::{OutFolder, target_of};
use super::stamps::{Delivered, Stamps, Unstamped, origin_of};
use super::{kept, owner, pieces};
use crate::project::Project;

/// The origin of a manifest that has yet to be completed. No ingredients have this fingerprint.
const INCOMPLETE: Digest = Digest::from_bytes([0; 32]);

/// Delivers folders for one build, from any thread.
pub struct Deliveries {
    store: Store,
    out: OutFolder,
    stamps: Stamps,
}

/// A delivered folder whose manifest is complete.
pub struct Completed<'t> {
    /// The size and digest of each file.
    pub files: Vec<(&'t TreePath, Output)>,
    /// Whether the manifest told of another build before.
    pub is_new: bool,
}

impl Deliveries {
    pub fn open(project: &Project) -> Self {
        let out = OutFolder::of(project.planner.root());
        // What a killed build has staged may take the room that this build needs.
        out.sweep();
        Self { store: project.store().clone(), out, stamps: Stamps::load(&project.state) }
    }

    /// Makes the folder `name` hold `tree`, and its `output_folders` hold nothing else.
    pub fn deliver(&self, name: &str, tree: &Tree, output_folders: &[String]) -> Result<()> {
        let folder = self.out.path.join(name);
        let before = self.stamps.earlier(name);
        if before.is_some_and(|before| before.is_untouched(&folder, tree))
            && kept::strays(&folder, output_folders, tree).is_empty()
        {
            return Ok(());
        }
        let delivered = self.replace(name, tree, output_folders, before);
        let context = || format!("cannot deliver to {}", folder.display());
        self.stamps.set(name, delivered.with_context(context)?);
        Ok(())
    }

    fn replace(
        &self,
        name: &str,
        tree: &Tree,
        output_folders: &[String],
        before: Option<&Delivered>,
    ) -> Result<Delivered> {
        let mut change = Change::begin(&self.out, name, tree)?;
        let folder = change.folder.clone();
        // The slow copying comes before the lock. Under it, only what another build has replaced
        // meanwhile is left to stage.
        let mut files = BTreeMap::new();
        self.stage(&mut change, tree, before, &mut files)?;
        change.lock()?;
        let mut unchanged = self.stage(&mut change, tree, before, &mut files)?;
        let old_manifest = Manifest::in_folder(&folder);
        let delivered_before: Vec<_> = match &old_manifest {
            Some(manifest) => manifest.outputs.keys().cloned().collect(),
            None => before.iter().flat_map(|it| &it.files).map(|(path, _)| path.clone()).collect(),
        };

        let stale = delivered_before.iter().filter(|path| !tree.contains_key(*path));
        let is_users = |path: &&TreePath| {
            let written = before.and_then(|before| before.file(path));
            let is_ours = |found: &Output| {
                old_manifest.as_ref().is_some_and(|it| kept::is_listed(it, path.as_str(), found))
                    || written.is_some_and(|written| written.digest == found.blake3)
                    || files.get(*path).is_some_and(|new| new.digest == found.blake3)
            };
            !written.is_some_and(|written| written.is_at(&folder.join(path)))
                && kept::is_users(&folder, path.as_ref(), is_ours)
        };
        let edited = files.keys().copied().chain(stale).filter(is_users);
        let mut users: Vec<PathBuf> = edited.map(|path| path.as_str().into()).collect();
        users.extend(kept::has_foreign_manifest(&folder).then(|| MANIFEST.into()));
        let mut strays = kept::strays(&folder, output_folders, tree);
        let listed: HashSet<&Path> = delivered_before.iter().map(AsRef::as_ref).collect();
        strays.retain(|path| !listed.contains(path.as_path()));
        kept::move_aside(&self.out, name, [users, strays.clone()].concat())?;
        kept::remove_emptied_folders(&folder, &strays, tree);
        files.append(&mut unchanged);

        let outputs = outputs(tree, files.values().map(|file| file.digest));
        let text = Manifest::of_files(target_of(name), outputs).text()?;
        let staged = change.stage_manifest(&text)?;
        let manifest = Unstamped::mark(&staged, INCOMPLETE, Digest::of(text))?;
        owner::claim(&self.out, target_of(name))?;
        change.commit(&delivered_before, tree)?;
        self.out.hide_from_git();

        let stamp =
            |(path, file): (&TreePath, Unstamped)| (path.clone(), file.stamp(&folder.join(path)));
        let files = files.into_iter().map(stamp).collect();
        Ok(Delivered { files, manifest: manifest.stamp(&folder.join(MANIFEST)) })
    }

    /// Adds to `staged` the files of `tree` that the folder lacks. Gives those that it has.
    fn stage<'t>(
        &self,
        change: &mut Change<'_>,
        tree: &'t Tree,
        before: Option<&Delivered>,
        staged: &mut BTreeMap<&'t TreePath, Unstamped>,
    ) -> Result<BTreeMap<&'t TreePath, Unstamped>> {
        let mut unchanged = BTreeMap::new();
        let mut due = Vec::new();
        for (path, content) in tree.iter().filter(|(path, _)| !staged.contains_key(path)) {
            let written = before.and_then(|before| before.file(path));
            match written.and_then(|file| file.unchanged(content, &change.folder.join(path))) {
                Some(file) => drop(unchanged.insert(path, file)),
                None => due.push((path, content)),
            }
        }
        let size = due.iter().map(|(_, content)| content.size()).fold(0, u64::saturating_add);
        ensure_space(&change.folder, size)?;
        self.store
            .prefetch(due.iter().flat_map(|(_, content)| content.sections.iter().copied()))?;
        for (path, content) in due {
            mlkiln_exec::check_interrupt()?;
            let file = change.add(path);
            let digest = self.store.deliver_file(content, &file)?;
            staged.insert(path, Unstamped::mark(&file, origin_of(content), digest)?);
        }
        Ok(unchanged)
    }

    /// Makes the manifest of the folder `name`, to which `tree` was delivered, tell of `ingredients`.
    pub fn complete_manifest<'t>(
        &self,
        name: &str,
        tree: &'t Tree,
        ingredients: &Ingredients<'_>,
    ) -> Result<Completed<'t>> {
        let delivered = self.stamps.get(name).context("nothing was delivered")?;
        let files = tree.iter().zip(&delivered.files).map(|((path, content), (_, file))| {
            (path, Output { size: content.size(), blake3: file.digest })
        });
        let files = files.collect();
        let fingerprint = ingredients.fingerprint();
        if delivered.manifest.origin == fingerprint {
            return Ok(Completed { files, is_new: false });
        }
        let outputs = outputs(tree, delivered.files.iter().map(|(_, file)| file.digest));
        let text = ingredients.manifest(outputs).text()?;
        let mut change = Change::begin(&self.out, name, tree)?;
        let staged = change.stage_manifest(&text)?;
        let manifest = Unstamped::mark(&staged, fingerprint, Digest::of(text))?;
        change.lock()?;
        let path = change.folder.join(MANIFEST);
        // Under any other manifest than this build's, the files are another build's too.
        if std::fs::read(&path).is_ok_and(|found| Digest::of(found) == delivered.manifest.digest) {
            fs_err::rename(staged, &path)?;
            let files = delivered.files.clone();
            self.stamps.set(name, Delivered { files, manifest: manifest.stamp(&path) });
        }
        Ok(Completed { files, is_new: true })
    }

    /// Removes the pieces in a delivered target's folder that this build does not show to be
    /// current, except the folders in `requested`. Call it before completing the target's manifest.
    pub fn remove_stale_pieces(
        &self,
        ingredients: &Ingredients<'_>,
        requested: &HashSet<&str>,
    ) -> Result<()> {
        let target = ingredients.target.name();
        // A target of one node can hold pieces only from a time when it was made otherwise.
        let is_one_node = ingredients.visits.iter().all(|visit| visit.id.as_str() == target);
        let is_new = || self.stamps.get(target).is_none_or(|it| it.manifest.origin == INCOMPLETE);
        if is_one_node && !is_new() {
            return Ok(());
        }
        for folder in pieces::folders_in(&self.out, target) {
            if !requested.contains(folder.as_str()) {
                withdraw(&self.out, &folder, |manifest| {
                    manifest.is_of(target)
                        && !pieces::is_current(&folder, manifest, ingredients.visits)
                })?;
            }
        }
        Ok(())
    }

    /// Ends the build's deliveries.
    pub fn close(&self) {
        self.out.sweep();
        self.out.hide_from_git();
        if let Err(error) = self.stamps.save() {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
    }
}

/// The folders in `tree` that are outputs as a whole: those among the `promised` paths or, if nothing
/// was promised, those at the top. The folder that pieces are delivered to is shared with them.
pub fn output_folders(tree: &Tree, promised: Option<&[TreePath]>) -> Vec<String> {
    let is_folder = |path: &&TreePath| tree.get(*path).is_none_or(|it| it.mode == Mode::Folder);
    let folders: BTreeSet<_> = match promised {
        Some(paths) => paths.iter().filter(is_folder).map(TreePath::as_str).collect(),
        None => tree.keys().filter_map(|path| path.folders().next()).collect(),
    };
    folders.into_iter().filter(|name| *name != pieces::PIECES).map(str::to_owned).collect()
}

/// A manifest's list of the files in `tree`, whose bytes have `digests`.
fn outputs(tree: &Tree, digests: impl Iterator<Item = Digest>) -> Outputs {
    (tree.iter().zip(digests))
        .map(|((path, content), blake3)| {
            (path.clone(), Some(Output { size: content.size(), blake3 }))
        })
        .collect()
}
