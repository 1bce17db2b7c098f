//! A task's inputs, as they enter its key and its folder.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Content, Digest, Files, Mode, Source, TreePath};
use mlkiln_exec::Staged;
use mlkiln_graph::{Finished, Input, Node, NodeRef};
use mlkiln_plan::{OUT, Planner};

use crate::hub::HubInput;
use crate::listing::{FileMap, Listing};
use crate::outputs::Mount;
use crate::outside::{InPlace, environment_of};

/// What a task is declared to read.
#[derive(Default)]
pub(crate) struct Inputs {
    pub(crate) files: FileMap,
    /// The folders and globs that have too many files to key one by one.
    pub(crate) large: BTreeMap<String, Arc<Listing>>,
    /// What each input takes from other targets.
    pub(crate) outputs: BTreeMap<String, Output>,
    /// The files on the hub, by their full names.
    pub(crate) hub: BTreeMap<TreePath, HubInput>,
    /// The files that are not copied, by their written paths. `None` is an empty folder.
    pub(crate) uncopied: BTreeMap<String, Option<Source>>,
    /// How the task reaches the files that are not copied.
    pub(crate) in_place: InPlace,
}

/// What one input takes from another target.
pub(crate) enum Output {
    /// The file or folder `out/NAME/PATH`, under that very path.
    Direct(NodeRef, Mount),
    /// A tree whose files have their paths in the project.
    View(NodeRef),
}

impl Inputs {
    /// Has the programs of a Python environment run where they lie, since a copy would run without
    /// its packages. An environment that is an input as a whole is copied as a whole.
    pub(crate) fn leave_environments_in_place(&mut self, planner: &Planner) {
        let lone_program = |(path, source): (&TreePath, &Option<Source>)| {
            let above = path.folders().next_back()?.strip_suffix("bin")?;
            let real = planner.root().join(path);
            let is_whole = self.files.contains_key(&*format!("{above}pyvenv.cfg"));
            (!is_whole && runs_in_environment(source.as_ref()?, &real))
                .then(|| (path.clone(), real))
        };
        let programs: Vec<_> = self.files.iter().filter_map(lone_program).collect();
        for (path, real) in programs {
            self.uncopied.insert(path.to_string(), self.files.remove(&path).flatten());
            self.in_place.add_program(format!("./{path}"), real);
        }
    }

    /// Whether any may lie in `out/`: another target's output, or a file that the user put there.
    pub(crate) fn has_some_in_out(&self) -> bool {
        let mut files =
            self.files.keys().chain(self.large.values().flat_map(|it| it.files.keys().next()));
        !self.outputs.is_empty() || files.any(|path| path.is_within(OUT))
    }

    /// Keys `node` on them.
    pub(crate) fn declare(&self, mut node: Node) -> Node {
        let copied = self.files.iter().map(|(path, source)| (path.as_str(), source));
        let uncopied = self.uncopied.iter().map(|(path, source)| (path.as_str(), source));
        for (path, source) in copied.chain(uncopied) {
            node = match source {
                Some(source) => {
                    node.input(["file ", path].concat(), &Input::Source(source.clone()))
                }
                None => node.digest(format!("folder {path}"), Content::folder().digest()),
            };
        }
        for (label, listing) in &self.large {
            node = node.digest(format!("the content of {label}"), listing.digest);
        }
        for (name, input) in &self.hub {
            node = node.digest(name.as_str(), Digest::of(input.file.id()));
        }
        for (label, output) in &self.outputs {
            node = match output {
                Output::Direct(root, Mount { inside: Some(inside), .. }) => {
                    node.input(label.as_str(), &Input::Output(*root, inside.clone()))
                }
                Output::Direct(tree, _) | Output::View(tree) => {
                    node.result_of(label.as_str(), *tree)
                }
            };
        }
        node
    }

    /// The files for the job of a task that runs in `folder`. Copying a user's file checks it against
    /// its digest.
    pub(crate) fn stage(
        &self,
        finished: &Finished,
        folder: Option<&TreePath>,
        digests: &Files,
    ) -> Result<BTreeMap<TreePath, Staged<'static>>> {
        let own = |source: &Option<Source>| {
            source.clone().map_or(Staged::Stored(Content::folder()), Staged::Source)
        };
        let files = self.files.iter().chain(self.large.values().flat_map(|listing| &listing.files));
        let mut staged: BTreeMap<_, _> =
            files.map(|(path, source)| (path.clone(), own(source))).collect();
        for output in self.outputs.values() {
            match output {
                Output::Direct(root, mount) => {
                    for (path, content) in mount.files(&finished.record(*root)?.outputs, "") {
                        staged.insert(TreePath::new(path)?, Staged::Stored(content.clone()));
                    }
                }
                Output::View(view) => {
                    let tree = finished.record(*view)?.outputs.clone().into_iter();
                    staged.extend(tree.map(|(path, content)| (path, Staged::Stored(content))));
                }
            }
        }
        let beside_command = |path: &TreePath| folder.map_or(path.clone(), |it| it.join(path));
        // `out/NAME` is the root's from every folder, so the command finds it beside itself.
        if folder.is_some() {
            let in_out: Vec<_> = staged.extract_if(.., |path, _| path.is_within(OUT)).collect();
            staged.extend(in_out.into_iter().map(|(path, file)| (beside_command(&path), file)));
        }
        let mut claims = HashMap::<_, usize>::new();
        self.hub.values().for_each(|input| *claims.entry(&input.path).or_default() += 1);
        for HubInput { file, path, full_name } in self.hub.values() {
            let is_taken = claims[path] > 1 || staged.contains_key(&beside_command(path));
            let source = digests.file(&file.fetch()?)?;
            let path = beside_command(if is_taken { full_name } else { path });
            staged.insert(path, Staged::Source(source));
        }
        Ok(staged)
    }
}

/// Whether `source`, which lies at `real`, is a program of a Python environment.
pub(crate) fn runs_in_environment(source: &Source, real: &Path) -> bool {
    source.mode() == Mode::Executable && environment_of(real).is_some()
}
