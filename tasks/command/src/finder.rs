//! Finds a task's inputs: the user's files, folders and globs, and outputs of other targets.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_hub::Spec;
use mlkiln_plan::{MANIFEST, OUT, Place, Planner, Problem, Settings, WILDCARDS};

use crate::hub;
use crate::inputs::{Inputs, Output, runs_in_environment};
use crate::listing::Listing;
use crate::outputs::{Mount, Selection};
use crate::outside::{InPlace, Outside};
use crate::pattern::Pattern;

/// A folder or glob with more files than this enters the key as one digest, which all tasks that
/// name it share. The files of a smaller one enter one by one, so that `explain` can name them.
const MAX_NAMED_FILES: usize = 1000;

/// Gathers the [`Inputs`] of one task.
pub(crate) struct Finder<'a> {
    planner: &'a Planner,
    settings: &'a Settings,
    /// What the task writes.
    outputs: &'a [TreePath],
    inputs: Inputs,
    selections: Vec<(Written<'a>, String, Selection)>,
}

/// A path as Build.toml spells it, and the key that it stands under.
#[derive(Clone, Copy)]
pub(crate) struct Written<'a> {
    pub(crate) key: &'static str,
    pub(crate) text: &'a str,
}

impl<'a> Finder<'a> {
    pub(crate) fn new(
        planner: &'a Planner,
        settings: &'a Settings,
        outputs: &'a [TreePath],
    ) -> Self {
        Self { planner, settings, outputs, inputs: Inputs::default(), selections: Vec::new() }
    }

    /// Adds a file, a folder or a glob.
    pub(crate) fn add(&mut self, written: Written<'a>) -> Result<()> {
        let Written { key, text } = written;
        if let Some(spec) = Spec::parse(text).filter(|_| key == "inputs") {
            let files = hub::find(self.planner, self.settings, text, spec)?.into_iter();
            self.inputs.hub.extend(files.map(|input| (input.full_name.clone(), input)));
            return Ok(());
        }
        if text.split('/').all(|part| matches!(part, "" | ".")) && !text.starts_with('/') {
            return self.add_listing(written, ".", "", None);
        }
        let Ok(path) = self.path_of(written) else { return self.add_outside(written, text) };
        let has_wildcard = path.as_str().contains(WILDCARDS);
        // With `./`, a file that is named `~` is not taken for the home folder.
        let place = match path.as_str() {
            tilde if tilde.starts_with('~') => self.planner.place_of(&format!("./{tilde}")),
            plain => self.planner.place_of(plain),
        };
        match place {
            Place::Leftover { name } => {
                bail!(self.planner.leftover(self.settings, key, text, &name))
            }
            Place::Out => {
                let mounts = self.mounts_in_out(path.as_str(), "*")?;
                if mounts.is_empty() {
                    bail!(self.problem(written, "no other target has a folder in out/"));
                }
                self.select(written, path.as_str(), mounts, None, false);
            }
            Place::Output { target, inside }
                if !inside
                    .as_ref()
                    .is_some_and(|inside| has_wildcard && inside.as_str().contains(WILDCARDS)) =>
            {
                let mount = Mount { at: path.clone(), target, inside };
                self.select(written, path.as_str(), vec![mount], None, false);
            }
            Place::Output { .. } => self.add_glob(written, &path)?,
            Place::Ordinary { metadata, .. } => {
                let absolute = self.planner.root().join(&path);
                match metadata.map_or_else(|| absolute.metadata(), Ok) {
                    Ok(found) if found.is_dir() && key == "inputs" => {
                        self.add_listing(written, path.as_str(), path.as_str(), None)?;
                    }
                    Ok(found) => {
                        let source = self.planner.files().file_with(absolute, &found);
                        let source =
                            source.map_err(|error| self.problem(written, format!("{error:#}")))?;
                        self.inputs.files.insert(path, Some(source));
                    }
                    Err(_) if has_wildcard && key == "inputs" => self.add_glob(written, &path)?,
                    Err(error) => bail!(self.planner.missing(self.settings, key, text, &error)),
                }
            }
        }
        Ok(())
    }

    /// Adds the user's program `spelt`, which was found by way of `written`.
    pub(crate) fn add_program(&mut self, written: Written<'_>, spelt: &str) -> Result<()> {
        let Ok(path) = self.path_of(Written { text: spelt, ..written }) else {
            return self.add_outside(written, spelt);
        };
        let absolute = self.planner.path(self.settings, written.key, spelt)?;
        self.inputs.files.insert(path, Some(self.planner.files().file(&absolute)?));
        Ok(())
    }

    /// Adds the file, folder or glob `spelt`, which lies outside the project.
    fn add_outside(&mut self, written: Written<'_>, spelt: &str) -> Result<()> {
        let Self { planner, settings, .. } = *self;
        let Outside { start, rest } = Outside::of(spelt);
        let base = planner.file().resolve(&start);
        let real = base.join(&rest);
        planner.ensure_ordinary(settings, written.key, written.text, &real)?;
        let is_data = written.key == "inputs";
        let pattern = match real.metadata() {
            Ok(found) if found.is_dir() && is_data => None,
            Ok(found) => {
                let source = planner.files().file_with(real.clone(), &found);
                let source = source.map_err(|error| self.problem(written, format!("{error:#}")))?;
                let is_program = !is_data || runs_in_environment(&source, &real);
                let add = if is_program { InPlace::add_program } else { InPlace::add_data };
                add(&mut self.inputs.in_place, format!("{start}{rest}"), real);
                self.inputs.uncopied.insert(start + &rest, Some(source));
                return Ok(());
            }
            Err(_) if is_data && rest.contains(WILDCARDS) => {
                Some(Pattern::new(&rest).map_err(|error| self.problem(written, error))?)
            }
            Err(error) => bail!(planner.missing(settings, written.key, written.text, &error)),
        };
        let folder = pattern.as_ref().map_or(&*rest, |pattern| pattern.split_at_wildcard().0);
        let read = || Listing::read(planner, &base, folder, pattern.as_ref(), &[]);
        let listing = planner.shared(&format!("{start}{rest}"), read)?;
        if let Some(name) = &listing.leftover {
            bail!(planner.leftover(settings, written.key, written.text, name));
        }
        if let Some(mount) = listing.mounts.first() {
            let message = format!("`{start}{}` leads into {OUT}/, where it may be stale", mount.at);
            bail!(
                self.problem(written, message)
                    .help("name it as out/NAME/..., and narrow this input")
            );
        }
        if pattern.is_some() && listing.files.is_empty() {
            bail!(self.no_match(written));
        }
        for (path, source) in &listing.files {
            // `..` and `~` exist for the task already, so it is their entries that get links.
            let entry = path.folders().next().unwrap_or(path.as_str());
            let linked = if folder.is_empty() { entry } else { folder };
            self.inputs.in_place.add_data(format!("{start}{linked}"), base.join(linked));
            self.inputs.uncopied.insert(format!("{start}{path}"), source.clone());
        }
        Ok(())
    }

    /// The path that an input has in the task's folder. One outside the project has none.
    pub(crate) fn path_of(&self, Written { text, .. }: Written<'_>) -> Result<TreePath> {
        let file = self.planner.file();
        let path = if text.starts_with('/') || text.split('/').next() == Some("~") {
            TreePath::below(file.root(), &file.resolve(text))
        } else {
            TreePath::new(text)
        };
        path.or_else(|outside| file.respell_in_out(text).map_or(Err(outside), TreePath::new))
    }

    /// Joins the task to the targets whose outputs it reads.
    pub(crate) fn finish(self) -> Result<Inputs> {
        let Self { planner, settings, mut inputs, selections, .. } = self;
        inputs.leave_environments_in_place(planner);
        // Every producer is asked for before any failure counts, so the task waits for all at once.
        let mut roots = Vec::new();
        for (Written { key, text }, _, selection) in &selections {
            roots.extend(selection.mounts.iter().map(|mount| {
                let inside = mount.inside.as_ref().filter(|_| selection.pattern.is_none());
                let inside = inside.filter(|inside| inside.as_str() != MANIFEST);
                let root = planner.output_of(settings, key, text, mount.target, inside);
                root.map(|root| match selection.takes_manifest(mount) {
                    true => planner.folder_of(mount.target),
                    false => root,
                })
            }));
        }
        let mut roots = roots.into_iter().collect::<Result<Vec<_>>>()?.into_iter();
        for (written, label, mut selection) in selections {
            let roots: Vec<_> = roots.by_ref().take(selection.mounts.len()).collect();
            let output = match &selection.mounts[..] {
                [mount]
                    if selection.pattern.is_none()
                        && mount.at.as_str() == label
                        && is_direct(planner, mount) =>
                {
                    Output::Direct(roots[0], selection.mounts.remove(0))
                }
                _ => Output::View(selection.view(
                    planner.graph(),
                    settings.name(),
                    written.text,
                    roots,
                )?),
            };
            inputs.outputs.insert(label, output);
        }
        Ok(inputs)
    }

    fn add_glob(&mut self, written: Written<'a>, path: &TreePath) -> Result<()> {
        let compile =
            || Ok(Pattern::new(path.as_str()).map_err(|error| self.problem(written, error))?);
        let pattern = self.planner.shared(path.as_str(), compile)?;
        let (folder, next) = pattern.split_at_wildcard();
        let mounts = match self.planner.file().place_at(&self.planner.root().join(folder)) {
            Place::Output { target, inside } => {
                vec![Mount { at: TreePath::new(folder)?, target, inside }]
            }
            Place::Out => self.mounts_in_out(folder, next)?,
            Place::Ordinary { .. } | Place::Leftover { .. } => Vec::new(),
        };
        if mounts.is_empty() {
            return self.add_listing(written, path.as_str(), folder, Some(pattern.clone()));
        }
        self.select(written, path.as_str(), mounts, Some(pattern), false);
        Ok(())
    }

    /// Adds the folder or glob `label`, all of which lies below `folder`.
    fn add_listing(
        &mut self,
        written: Written<'a>,
        label: &str,
        folder: &str,
        pattern: Option<Arc<Pattern>>,
    ) -> Result<()> {
        let root = self.planner.root();
        // A copy of an output, left by a run by hand, would pass for this run's. An input that
        // names the output, or a part of it, is one that the task changes.
        let is_old_copy = |output: &&TreePath| {
            (folder.is_empty() || output.folders().any(|above| above == folder))
                && root.join(output).symlink_metadata().is_ok()
        };
        let left_out: Vec<_> =
            self.outputs.iter().filter(is_old_copy).map(TreePath::as_str).collect();
        let read = || Listing::read(self.planner, root, folder, pattern.as_deref(), &left_out);
        let listing = self.planner.shared(&[&[label][..], &left_out].concat().join("\0"), read)?;
        if let Some(name) = &listing.leftover {
            bail!(self.planner.leftover(self.settings, written.key, written.text, name));
        }
        let mounts: Vec<_> =
            listing.mounts.iter().filter(|mount| self.is_other(mount.target)).cloned().collect();
        if pattern.is_some() && mounts.is_empty() && listing.files.is_empty() {
            bail!(self.no_match(written));
        }
        if !mounts.is_empty() {
            self.select(written, label, mounts, pattern, !listing.files.is_empty());
        }
        if listing.files.len() > MAX_NAMED_FILES {
            self.inputs.large.insert(label.to_owned(), listing);
        } else {
            self.inputs.files.extend(listing.files.clone());
        }
        Ok(())
    }

    /// The folders of the other targets that `names` matches. The project calls `out/` `folder`.
    fn mounts_in_out(&self, folder: &str, names: &str) -> Result<Vec<Mount>> {
        let file = self.planner.file();
        // The start of `{a/x,b/y}` is no glob by itself, and may stand for any target.
        let targets = file.matching(names).unwrap_or_else(|| (0..file.targets().len()).collect());
        let mount = |target: usize| {
            let at = TreePath::new(format!("{folder}/{}", file.targets()[target].name()))?;
            Ok(Mount { at, target, inside: None })
        };
        targets.into_iter().filter(|&target| self.is_other(target)).map(mount).collect()
    }

    fn select(
        &mut self,
        written: Written<'a>,
        label: &str,
        mounts: Vec<Mount>,
        pattern: Option<Arc<Pattern>>,
        has_own_files: bool,
    ) {
        let selection = Selection { mounts, pattern, has_own_files };
        self.selections.push((written, label.to_owned(), selection));
    }

    fn no_match(&self, written: Written<'_>) -> Problem {
        let problem = self.problem(written, format!("no file matches `{}`", written.text));
        problem.help("`*` stays within a folder; `**/` crosses folders")
    }

    fn is_other(&self, target: usize) -> bool {
        self.planner.file().targets()[target].name() != self.settings.name()
    }

    fn problem(&self, written: Written<'_>, message: impl std::fmt::Display) -> Problem {
        self.settings.item_problem(written.key, written.text, message)
    }
}

/// Whether `mount` is a file or folder that is spelt `out/NAME/PATH`, so that its path in the
/// project tells its path among the target's outputs.
fn is_direct(planner: &Planner, mount: &Mount) -> bool {
    let name = planner.file().targets()[mount.target].name();
    let parts = mount.at.as_str().splitn(3, '/');
    mount.inside.as_ref().is_some_and(|inside| parts.eq([OUT, name, inside.as_str()]))
}
