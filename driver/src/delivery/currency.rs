//! Whether a folder in `out/` is what a build would leave there. Nothing is changed.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use mlkiln_cache::{Content, Digest, Mode, Tree, TreePath};
use mlkiln_plan::manifest::{Manifest, Output, Outputs};
use mlkiln_plan::{Ingredients, MANIFEST, OUT};
use serde::Serialize;

use super::deliveries::output_folders;
use super::kept;
use super::stamps::Stamps;
use crate::project::Project;

/// How a target's folder stands to the project as it is today.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "status", content = "reason", rename_all = "snake_case")]
pub enum State {
    /// A build would leave it as it is.
    Current,
    /// A build would change it, or would have to run a node to know. It holds the reason.
    Stale(String),
    /// Nothing has been delivered.
    Missing,
}

/// A project's `out/`, with what is remembered of its deliveries.
pub struct OutAsItIs {
    path: PathBuf,
    stamps: Stamps,
}

impl OutAsItIs {
    pub fn of(project: &Project) -> Self {
        Self { path: project.planner.root().join(OUT), stamps: Stamps::load(&project.state) }
    }

    /// Whether anything has been delivered to the folder `name`.
    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).join(MANIFEST).exists()
    }

    /// The state of the folder `name`, to which a build would deliver `tree`.
    pub fn state(&self, name: &str, tree: &Tree, ingredients: &Ingredients<'_>) -> State {
        let folder = self.path.join(name);
        let before = self.stamps.earlier(name);
        let is_untouched = before.is_some_and(|before| {
            before.is_untouched(&folder, tree)
                && before.manifest.origin == ingredients.fingerprint()
        });
        if !is_untouched {
            if !self.has(name) {
                return State::Missing;
            }
            let unchanged = |path: &TreePath, content: &Content| {
                Some(before?.file(path)?.unchanged(content, &folder.join(path))?.digest)
            };
            if let Some(reason) = difference(&folder, tree, ingredients, unchanged) {
                return State::Stale(reason);
            }
        }
        let whole = output_folders(tree, ingredients.plan.promised.as_deref());
        match kept::strays(&folder, &whole, tree).first() {
            Some(stray) => State::Stale(format!("{} is no output", stray.display())),
            None => State::Current,
        }
    }
}

/// How `folder` differs from `tree` under the manifest of `ingredients`, if it does. `unchanged`
/// gives the digest of a file that need not be read.
fn difference(
    folder: &Path,
    tree: &Tree,
    ingredients: &Ingredients<'_>,
    unchanged: impl Fn(&TreePath, &Content) -> Option<Digest>,
) -> Option<String> {
    let Some(found) = Manifest::in_folder(folder).filter(|manifest| manifest.complete) else {
        return Some("its delivery was cut short, or its manifest is damaged".to_owned());
    };
    let mut expected = ingredients.manifest(Outputs::new());
    let names = expected.settings.keys().chain(found.settings.keys());
    let mut changed =
        names.filter(|name| expected.settings.get(*name) != found.settings.get(*name));
    if let Some(name) = changed.next() {
        let [old, new] = [&found, &expected]
            .map(|it| it.settings.get(name).map_or("(not set)".to_owned(), ToString::to_string));
        return Some(format!("it was built with {name} = {old}, which is {new} here"));
    }
    for (path, content) in tree {
        let file = folder.join(path);
        let Some(blake3) = unchanged(path, content).or_else(|| digest_if_holds(&file, content))
        else {
            let fault = if file.exists() { "is not what a build delivers" } else { "is missing" };
            return Some(format!("{path} {fault}"));
        };
        expected.outputs.insert(path.clone(), Some(Output { size: content.size(), blake3 }));
    }
    (expected.text().ok() != found.text().ok())
        .then(|| "its manifest tells of another build".to_owned())
}

/// The digest of the file at `path`, if it is `content`. No blob is read.
fn digest_if_holds(path: &Path, content: &Content) -> Option<Digest> {
    let found = path.symlink_metadata().ok()?;
    if content.mode == Mode::Folder {
        return found.is_dir().then(|| content.digest());
    }
    let is_executable = found.permissions().mode() & 0o100 != 0;
    let fits = found.len() == content.size() && is_executable == (content.mode == Mode::Executable);
    let mut file = (found.is_file() && fits).then(|| std::fs::File::open(path).ok())??;
    for section in &content.sections {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader((&mut file).take(section.size)).ok()?;
        (Digest::from_bytes(hasher.finalize().into()) == section.digest).then_some(())?;
    }
    match content.sections[..] {
        [only] => Some(only.digest),
        _ => Some(Output::read(path).ok()?.blake3),
    }
}
