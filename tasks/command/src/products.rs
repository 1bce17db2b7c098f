//! What a task writes: its `outputs`, and how they are taken from its folder.

use std::collections::BTreeSet;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use mlkiln_cache::TreePath;
use mlkiln_exec::{INPUT_TIME, Job, Workspace, check_outputs};
use mlkiln_graph::Run;
use mlkiln_observe::{Machine, report_links};
use mlkiln_plan::{MANIFEST, Planner, Problem, Settings, WILDCARDS};
use walkdir::WalkDir;

use crate::pattern::Pattern;

/// The items of `outputs`, as seen from the folder that the command runs in.
pub(crate) struct Products {
    /// That folder as seen from the project's root, unless it is the root.
    pub(crate) folder: Option<TreePath>,
    /// The files and folders.
    pub(crate) named: Vec<TreePath>,
    globs: Vec<Pattern>,
}

impl Products {
    pub(crate) fn read(planner: &Planner, settings: &Settings) -> Result<Self, Problem> {
        let folder = Some(settings.folder()).filter(|folder| !folder.is_empty());
        let folder = folder.map(TreePath::new).transpose().map_err(Problem::new)?;
        let mut products = Self { folder, named: Vec::new(), globs: Vec::new() };
        for text in settings.texts("outputs") {
            let path = path_of(planner, settings, text)?;
            if path.as_str().contains(WILDCARDS) {
                let glob = Pattern::new(path.as_str());
                products.globs.push(glob.map_err(|it| settings.item_problem("outputs", text, it))?);
            } else {
                products.named.push(path);
            }
        }
        Ok(products)
    }

    /// The paths of all outputs, unless a glob leaves them open.
    pub(crate) fn promised(&self) -> Option<Vec<TreePath>> {
        self.globs.is_empty().then(|| self.named.clone())
    }

    /// All items in one line, in an order of their own.
    pub(crate) fn shown(&self) -> String {
        if let ([only], []) = (&self.named[..], &self.globs[..]) {
            return shell_words::quote(only.as_str()).into_owned();
        }
        let globs = self.globs.iter().map(Pattern::as_str);
        let mut all: Vec<_> = self.named.iter().map(TreePath::as_str).chain(globs).collect();
        all.sort_unstable();
        shell_words::join(all)
    }

    /// A path in the command's folder, as seen from the project's root.
    pub(crate) fn in_project(&self, path: &TreePath) -> TreePath {
        self.folder.as_ref().map_or_else(|| path.clone(), |folder| folder.join(path))
    }

    /// Gives them to `job`.
    pub(crate) fn assign(&self, job: &mut Job<'_>) -> Result<()> {
        job.outputs = self.named.iter().map(|path| self.in_project(path)).collect();
        for glob in &self.globs {
            // This has the folder made that the matches will lie in.
            let (folder, next) = glob.split_at_wildcard();
            let inside = TreePath::new(format!("./{folder}/{next}"))?;
            job.optional_outputs.push(self.in_project(&inside));
        }
        // A farm hands back only what is named beforehand.
        job.local_only |= !self.globs.is_empty();
        Ok(())
    }

    /// Makes what the finished `job` wrote the outputs of `run`.
    pub(crate) fn keep(
        &self,
        run: &mut Run<'_>,
        job: &Job<'_>,
        ran: &Workspace,
        machine: &Machine,
    ) -> Result<()> {
        let mut matched = BTreeSet::new();
        for glob in &self.globs {
            matched.extend(self.matches(glob, job, ran)?);
        }
        if !matched.is_empty() {
            let outputs = matched.iter().cloned().collect();
            check_outputs(&Job { outputs, secrets: job.secrets.clone(), ..Job::default() }, ran)?;
        }
        let prefix = self.folder.as_ref().map_or(0, |folder| folder.as_str().len() + 1);
        let outputs: Vec<_> = job.outputs.iter().chain(&matched).collect();
        let behind_links = ran.behind_links(&outputs)?;
        for output in outputs {
            for (path, content) in ran.store(run.store(), output)? {
                let path = &path.as_str()[prefix..];
                ensure!(
                    path != MANIFEST,
                    "an output cannot be named {MANIFEST}; put it in a folder"
                );
                run.output(path, content)?;
            }
        }
        report_links(run, job, machine, behind_links)
    }

    /// The files and empty folders that `glob` takes, but for inputs that the job left as they were.
    fn matches(&self, glob: &Pattern, job: &Job<'_>, ran: &Workspace) -> Result<Vec<TreePath>> {
        let base = self.folder.as_ref().map_or(ran.folder().to_owned(), |folder| ran.path(folder));
        let name_of = |entry: &walkdir::DirEntry| {
            entry.path().strip_prefix(&base).unwrap_or(entry.path()).to_string_lossy().into_owned()
        };
        let mut found = Vec::new();
        let walk = WalkDir::new(&base).min_depth(1).into_iter();
        for entry in walk.filter_entry(|entry| glob.may_reach(&name_of(entry))) {
            let entry = entry?;
            let is_filled = || entry.path().read_dir().is_ok_and(|mut all| all.next().is_some());
            if !glob.matches(&name_of(&entry)) || (entry.file_type().is_dir() && is_filled()) {
                continue;
            }
            let path = TreePath::below(ran.folder(), entry.path())?;
            let is_untouched = entry.metadata()?.modified()? == UNIX_EPOCH + INPUT_TIME;
            if !(is_untouched && (entry.file_type().is_dir() || job.inputs.contains_key(&path))) {
                found.push(path);
            }
        }
        ensure!(
            !found.is_empty(),
            "it exited with status 0 but wrote nothing that matches `{}`",
            glob.as_str()
        );
        Ok(found)
    }
}

/// The path that an item of `outputs` names. `dist/**` and `dist/*` are the folder `dist`.
fn path_of(planner: &Planner, settings: &Settings, text: &str) -> Result<TreePath, Problem> {
    let path = if text.starts_with('/') || text.split('/').next() == Some("~") {
        TreePath::below(&planner.root().join(settings.folder()), &planner.file().resolve(text))
    } else {
        TreePath::new(text)
    };
    let mut path = path.map_err(|_| {
        let place = match settings.folder() {
            "" => "the project",
            folder => folder,
        };
        let message = format!("`{text}` is not a path inside {place}");
        settings.item_problem("outputs", text, message).help(
            "a task writes in a folder of its own, and its outputs are delivered to out/NAME/",
        )
    })?;
    while let Some((folder, "*" | "**")) = path.as_str().rsplit_once('/')
        && let Ok(folder) = TreePath::new(folder)
    {
        path = folder;
    }
    Ok(path)
}
