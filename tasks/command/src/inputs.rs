//! A task's inputs: files, folders and globs of the project, and outputs of other targets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use globset::{GlobBuilder, GlobMatcher};
use mlkiln_cache::{Content, Source, Tree, TreePath};
use mlkiln_exec::Staged;
use mlkiln_graph::{Finished, Input, Node, NodeRef};
use mlkiln_plan::{OUT, Planner, Problem, Settings};

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// What a task's folder holds before it runs.
#[derive(Default)]
pub(crate) struct Inputs {
    /// `None` is an empty folder.
    files: BTreeMap<TreePath, Option<Source>>,
    /// Outputs of other targets, each tree under its paths in the project.
    outputs: BTreeMap<TreePath, NodeRef>,
}

impl Inputs {
    pub(crate) fn find(planner: &Planner, settings: &Settings) -> Result<Self> {
        let mut inputs = Self::default();
        for written in settings.texts("inputs") {
            if written.split('/').all(|part| matches!(part, "" | ".")) && !written.starts_with('/')
            {
                inputs.walk(planner, planner.root(), None)?;
                continue;
            }
            let path = inside_project(planner, settings, "inputs", written)?;
            match &planner.file().producers_of(written)[..] {
                [] => inputs.add_files(planner, settings, written, path)?,
                producers => inputs.add_outputs(planner, settings, written, path, producers)?,
            }
        }
        Ok(inputs)
    }

    /// Makes a program of the project an input, unless it is one.
    pub(crate) fn add_program(
        &mut self,
        planner: &Planner,
        settings: &Settings,
        written: &str,
    ) -> Result<()> {
        let path = inside_project(planner, settings, "run", written)?;
        if planner.file().producers_of(written).is_empty() {
            let found = std::fs::metadata(planner.root().join(&path));
            found.map_err(|error| planner.missing(settings, "run", written, &error))?;
            self.files
                .insert(path.clone(), Some(planner.files().file(&planner.root().join(path))?));
        } else if self.outputs.is_empty() {
            let problem =
                settings.problem("run", format_args!("`{written}` is another target's output"));
            bail!(problem.help("list it in `inputs` too"));
        }
        Ok(())
    }

    pub(crate) fn declare(&self, mut node: Node) -> Node {
        for (path, source) in &self.files {
            node = match source {
                Some(source) => node.input(format!("file {path}"), &Input::Source(source.clone())),
                None => node.digest(format!("folder {path}"), Content::folder().digest()),
            };
        }
        self.outputs.iter().fold(node, |node, (path, view)| node.result_of(path.as_str(), *view))
    }

    pub(crate) fn stage(&self, finished: &Finished) -> Result<BTreeMap<TreePath, Staged<'static>>> {
        let own = |source: &Option<Source>| {
            source.clone().map_or(Staged::Stored(Content::folder()), Staged::Source)
        };
        let mut staged: BTreeMap<_, _> =
            self.files.iter().map(|(path, source)| (path.clone(), own(source))).collect();
        for &view in self.outputs.values() {
            let tree = finished.record(view)?.outputs.clone();
            staged.extend(tree.into_iter().map(|(path, content)| (path, Staged::Stored(content))));
        }
        Ok(staged)
    }

    fn add_files(
        &mut self,
        planner: &Planner,
        settings: &Settings,
        written: &str,
        path: TreePath,
    ) -> Result<()> {
        let absolute = planner.root().join(&path);
        match std::fs::metadata(&absolute) {
            Ok(found) if found.is_dir() => drop(self.walk(planner, &absolute, None)?),
            Ok(found) => {
                let source = planner.files().file_with(absolute, &found);
                let unusable =
                    |error| settings.item_problem("inputs", written, format_args!("{error:#}"));
                self.files.insert(path, Some(source.map_err(unusable)?));
            }
            Err(_) if path.as_str().contains(WILDCARDS) => {
                let pattern = Pattern::new(settings, written, &path)?;
                let folder = planner.root().join(&pattern.folder);
                if !folder.is_dir() || self.walk(planner, &folder, Some(&pattern))? == 0 {
                    let problem = settings.item_problem(
                        "inputs",
                        written,
                        format_args!("no file matches `{written}`"),
                    );
                    bail!(problem.help("`*` stays within a folder; `**/` crosses folders"));
                }
            }
            Err(error) => bail!(planner.missing(settings, "inputs", written, &error)),
        }
        Ok(())
    }

    /// Adds what lies below `folder`, and counts it. mlkiln's own files are passed over: they
    /// change with each build.
    fn walk(
        &mut self,
        planner: &Planner,
        folder: &Path,
        pattern: Option<&Pattern>,
    ) -> Result<usize> {
        let root = planner.root();
        let own: [PathBuf; 3] =
            [root.join(OUT), root.join("Build.lock"), planner.store().folder().to_owned()];
        let wanted = |entry: &walkdir::DirEntry| {
            let relative = entry.path().strip_prefix(root).unwrap_or(entry.path());
            !own.iter().any(|path| path == entry.path())
                && pattern.is_none_or(|pattern| pattern.may_reach(relative))
        };
        let mut count = 0;
        for entry in
            walkdir::WalkDir::new(folder).follow_links(true).into_iter().filter_entry(wanted)
        {
            let matches = |path: &Path| {
                pattern.is_none_or(|p| p.matches(path.strip_prefix(root).unwrap_or(path)))
            };
            let entry = match entry {
                Err(error)
                    if error.path().is_some_and(|path| {
                        path.is_symlink() && !path.exists() && !matches(path)
                    }) =>
                {
                    continue;
                }
                entry => entry.with_context(|| format!("cannot list {}", folder.display()))?,
            };
            let is_folder = entry.file_type().is_dir();
            if entry.path() == root
                || !matches(entry.path())
                || (is_folder && fs_err::read_dir(entry.path())?.next().is_some())
            {
                continue;
            }
            let source = (!is_folder).then(|| planner.files().file(entry.path())).transpose()?;
            self.files.insert(TreePath::below(root, entry.path())?, source);
            count += 1;
        }
        Ok(count)
    }

    fn add_outputs(
        &mut self,
        planner: &Planner,
        settings: &Settings,
        written: &str,
        path: TreePath,
        producers: &[usize],
    ) -> Result<()> {
        let pattern = path
            .as_str()
            .contains(WILDCARDS)
            .then(|| Pattern::new(settings, written, &path))
            .transpose()?;
        let inside = path.as_str().splitn(3, '/').nth(2).filter(|_| pattern.is_none());
        let inside = inside.map(TreePath::new).transpose()?;
        let mut roots = Vec::new();
        for &producer in producers {
            let name = planner.file().targets()[producer].name();
            if name != settings.name() {
                let root =
                    planner.output_of(settings, "inputs", written, producer, inside.as_ref())?;
                roots.push((TreePath::new(format!("{OUT}/{name}"))?, root));
            }
        }
        let nodes: Vec<_> = roots.iter().map(|(_, root)| *root).collect();
        let (&first, others) = nodes.split_first().context("no other target matches")?;
        let wanted = path.clone();
        let view =
            planner.graph().view(settings.name(), first, others.iter().copied(), move |finished| {
                let (mut tree, mut any) = (Tree::new(), false);
                for (folder, root) in &roots {
                    for (file, content) in &finished.record(*root)?.outputs {
                        let file = folder.join(file);
                        if file.is_within(wanted.as_str())
                            || pattern.as_ref().is_some_and(|p| p.matches(file.as_ref()))
                        {
                            tree.insert(file, content.clone());
                        }
                    }
                    any |= folder.is_within(wanted.as_str());
                }
                ensure!(any || !tree.is_empty(), "no output matches the input `{wanted}`");
                Ok(tree)
            });
        self.outputs.insert(path, view);
        Ok(())
    }
}

/// A glob. One that matches a folder takes all that is in it.
struct Pattern {
    /// The part before the first wildcard.
    folder: PathBuf,
    /// How many components a match has, unless `**` leaves that open.
    depth: Option<usize>,
    matcher: GlobMatcher,
}

impl Pattern {
    fn new(settings: &Settings, written: &str, path: &TreePath) -> Result<Self, Problem> {
        let glob = GlobBuilder::new(path.as_str()).literal_separator(true).build();
        let glob = glob.map_err(|error| settings.item_problem("inputs", written, error))?;
        let parts = || path.as_str().split('/');
        Ok(Self {
            folder: parts().take_while(|part| !part.contains(WILDCARDS)).collect(),
            depth: (!path.as_str().contains("**") && !path.as_str().contains('{'))
                .then(|| parts().count()),
            matcher: glob.compile_matcher(),
        })
    }

    fn matches(&self, path: &Path) -> bool {
        path.ancestors().any(|path| !path.as_os_str().is_empty() && self.matcher.is_match(path))
    }

    fn may_reach(&self, path: &Path) -> bool {
        self.depth.is_none_or(|depth| path.components().count() < depth) || self.matches(path)
    }
}

/// A written path as one in the project.
pub(crate) fn inside_project(
    planner: &Planner,
    settings: &Settings,
    key: &str,
    written: &str,
) -> Result<TreePath, Problem> {
    let path = if written.starts_with(['/', '~']) {
        TreePath::below(planner.root(), &planner.file().resolve(written))
    } else {
        TreePath::new(written)
    };
    path.map_err(|_| {
        let problem = settings.item_problem(
            key,
            written,
            format_args!("`{written}` is not a path inside the project"),
        );
        problem.help(
            "a task sees only its private folder; link the file into the project, or move it there",
        )
    })
}
