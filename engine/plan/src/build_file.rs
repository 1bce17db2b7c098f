//! Build.toml and the files that it includes, as a checked list of targets.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::document::FILE_NAME;
use crate::expand::Expander;
use crate::include::{Found, find_root, include};
use crate::kind::Kind;
use crate::names::Names;
use crate::overrides;
use crate::place::{OUT, Place, Places, absolute};
use crate::problem::{Problem, Problems};
use crate::rooting;
use crate::setting::{self, Setting};
use crate::settings::Settings;
use crate::span::Document;
use crate::target::Target;
use crate::value::{Entry, table_of, take};

const MAX_TARGETS: usize = 1_000_000;

/// A top-level table that is no kind of target, such as `[toolchain]`.
#[derive(Debug)]
pub struct Section {
    /// The name in Build.toml.
    pub name: &'static str,
    /// What the table is for, in one sentence.
    pub about: &'static str,
    /// The keys that the table may have.
    pub keys: &'static [Setting],
}

/// All that a Build.toml may hold.
#[derive(Clone, Copy, Debug)]
pub struct Grammar {
    /// The kinds of target.
    pub kinds: &'static [Kind],
    /// The tables that hold no targets.
    pub sections: &'static [Section],
}

/// A project's description.
#[derive(Debug)]
pub struct BuildFile {
    root: PathBuf,
    /// The folder of the Build.toml that the command was started at. It is empty for the root's.
    pub(crate) here: String,
    /// The targets that the command line leaves out.
    pub(crate) excluded: HashSet<usize>,
    pub(crate) targets: Vec<Target>,
    sections: Vec<Settings>,
    pub(crate) places: Places,
}

impl BuildFile {
    /// The project's folder: the nearest with a Build.toml from `start` upwards or, if a Build.toml
    /// further up includes that one, its folder.
    pub fn find(start: &Path) -> Result<PathBuf, Problem> {
        Ok(find_root(start)?.root)
    }

    /// Reads the project that is [found](Self::find) from `start`, for a command that is run there.
    pub fn open(start: &Path, grammar: Grammar, overrides: &[String]) -> Result<Self> {
        Self::read_file(find_root(start)?, grammar, overrides)
    }

    /// Reads the Build.toml in `root`, and applies each `--set` of `overrides`.
    pub fn load(root: &Path, grammar: Grammar, overrides: &[String]) -> Result<Self> {
        Self::read_file(Found { root: root.to_owned(), here: String::new() }, grammar, overrides)
    }

    /// Reads `text` as if it were the Build.toml in `root`. Messages call it `name`.
    pub fn from_text(root: &Path, name: &str, text: &str, grammar: Grammar) -> Result<Self> {
        let found = Found { root: root.to_owned(), here: String::new() };
        Self::read(found, Document::new(name, text), grammar, &[])
    }

    /// The project's folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether the command was started at the root's Build.toml, and not at an included one.
    pub fn is_at_root(&self) -> bool {
        self.here.is_empty()
    }

    /// Every target, in the order of the files.
    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    /// The index of the target `name` in [`targets`](Self::targets).
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.places.names.index_of(name)
    }

    /// The absolute path for a written one, with `~` expanded.
    pub fn resolve(&self, written: &str) -> PathBuf {
        absolute(&self.root, written)
    }

    /// What the absolute `path` leads to.
    pub fn place_at(&self, path: &Path) -> Place {
        self.places.of(path)
    }

    /// A written path in the spelling `out/NAME/...`, if it leads into `out/`.
    pub fn respell_in_out(&self, written: &str) -> Option<String> {
        let (name, inside) = match self.place_at(&self.resolve(written)) {
            Place::Out => return Some(OUT.to_owned()),
            Place::Leftover { name } => (name, String::new()),
            Place::Output { target, inside } => {
                let inside = inside.map(|path| path.to_string()).unwrap_or_default();
                (self.targets[target].name().to_owned(), inside)
            }
            Place::Ordinary { real, .. } => {
                let (name, inside) = self.places.split_below_out(&real)?;
                (name.to_owned(), inside.to_str()?.to_owned())
            }
        };
        Some(format!("{OUT}/{name}/{inside}"))
    }

    /// The targets whose folders a written path leads into, or holds.
    pub fn producers_of(&self, written: &str) -> Vec<usize> {
        match self.place_at(&self.resolve(written)) {
            Place::Output { target, .. } => vec![target],
            Place::Out => (0..self.targets.len()).collect(),
            Place::Ordinary { .. } | Place::Leftover { .. } => Vec::new(),
        }
    }

    /// The settings of a section of the grammar. They are all defaults if it was not written.
    ///
    /// # Panics
    /// If the grammar has no such section.
    pub fn section(&self, name: &str) -> &Settings {
        self.sections
            .iter()
            .find(|section| section.name == name)
            .expect("the section is in the grammar")
    }

    /// The settings of each section of the grammar.
    pub fn sections(&self) -> &[Settings] {
        &self.sections
    }

    /// Turns the flag `key` off in every target that has it.
    pub fn turn_off(&mut self, key: &str) {
        overrides::turn_off(&mut self.targets, key);
    }

    fn read_file(found: Found, grammar: Grammar, overrides: &[String]) -> Result<Self> {
        let document = Document::read(&found.root.join(FILE_NAME), FILE_NAME.to_owned())?;
        Self::read(found, document, grammar, overrides)
    }

    fn read(
        Found { root, here }: Found,
        document: Document,
        grammar: Grammar,
        overrides: &[String],
    ) -> Result<Self> {
        let blank = |section: &Section| Settings {
            name: section.name.to_owned(),
            span: None,
            keys: section.keys,
            entries: Vec::new(),
        };
        let sections = grammar.sections.iter().map(blank).collect();
        let places = Places::new(&root);
        let excluded = HashSet::new();
        let mut file = Self { root, here, excluded, targets: Vec::new(), sections, places };
        let mut problems = Problems::default();

        // In a lone file without these signs, each path is as the root spells it already.
        let has_signs = ["${", "//", "\\"].iter().any(|sign| document.text.contains(sign));
        let mut entries = std::sync::Arc::new(document).parse()?;
        let included = take(&mut entries, "include")
            .map(|entry| include(&file.root, entry.value))
            .transpose()?;
        let needs_rooting = has_signs || included.is_some() || !overrides.is_empty();
        let defaults = file.defaults(take(&mut entries, "defaults"), grammar, &mut problems)?;
        entries
            .into_iter()
            .for_each(|entry| file.add(entry, grammar, &defaults, true, &mut problems));
        for entry in included.into_iter().flatten() {
            file.add(entry, grammar, &defaults, false, &mut problems);
        }
        for assignment in overrides {
            let Self { here, targets, sections, .. } = &mut file;
            let applied = overrides::apply(assignment, here, targets, sections, &mut problems);
            problems.take(applied);
        }
        for target in file.targets.iter_mut().filter(|_| needs_rooting) {
            let rooted = rooting::apply(target.kind.keys, &mut target.settings.entries);
            target.problem = rooted.err().map(Box::new);
        }
        // A key that was misspelt or wrong is not also reported as missing.
        if problems.0.is_empty() {
            file.index(&mut problems);
        }
        problems.into_result()?;
        Ok(file)
    }

    /// The checked entries of `[defaults.KIND]`, by kind.
    fn defaults(
        &mut self,
        entry: Option<Entry>,
        grammar: Grammar,
        problems: &mut Problems,
    ) -> Result<HashMap<&'static str, Vec<Entry>>, Problem> {
        let mut defaults = HashMap::new();
        for entry in
            entry.map(|entry| table_of("`defaults`", entry.value)).transpose()?.unwrap_or_default()
        {
            let kind =
                grammar.kinds.iter().find(|kind| kind.name == entry.name).ok_or_else(|| {
                    Problem::at(
                        &entry.name_span,
                        format_args!("defaults are given per kind, and `{}` is none", entry.name),
                    )
                    .suggest(&entry.name, grammar.kinds.iter().map(|kind| kind.name))
                })?;
            let mut expander = Expander { kind, targets: &mut self.targets, problems };
            defaults.insert(kind.name, expander.layer(&[], table_of(kind.name, entry.value)?));
        }
        Ok(defaults)
    }

    /// Adds a top-level table: the targets of a kind, or a section.
    fn add(
        &mut self,
        entry: Entry,
        grammar: Grammar,
        defaults: &HashMap<&str, Vec<Entry>>,
        is_root: bool,
        problems: &mut Problems,
    ) {
        if problems.is_full() {
            return;
        }
        let Entry { name, name_span, value } = entry;
        let section = self.sections.iter_mut().find(|section| section.name == name);
        if let Some(kind) = grammar.kinds.iter().find(|kind| kind.name == name) {
            let tables = problems.take(table_of(&format!("`{name}`"), value)).unwrap_or_default();
            let mut expander = Expander { kind, targets: &mut self.targets, problems };
            for table in tables {
                if expander.targets.len() > MAX_TARGETS {
                    let message = format!("there are more than the limit of {MAX_TARGETS} targets");
                    return problems.push(Problem::at(&table.name_span, message));
                }
                expander.expand(table, defaults.get(kind.name).map_or(&[], Vec::as_slice));
            }
        } else if !is_root && (section.is_some() || name == "include" || name == "defaults") {
            let problem =
                Problem::at(&name_span, format_args!("an included file cannot have `{name}`"));
            problems.push(problem.help(format_args!("move it to {FILE_NAME}")));
        } else if let Some(section) = section {
            section.entries =
                problems.take(table_of(&format!("`{name}`"), value)).unwrap_or_default();
            section.span = Some(name_span);
            setting::check_all(&[section.keys], &mut section.entries, problems);
        } else {
            let known = (grammar.kinds.iter().map(|kind| kind.name))
                .chain(grammar.sections.iter().map(|section| section.name))
                .chain(["include", "defaults"]);
            problems.push(
                Problem::at(&name_span, format_args!("unknown table `{name}`"))
                    .suggest(&name, known),
            );
        }
    }

    /// Notes each target's name, and checks that it is unique and that no required key is missing.
    fn index(&mut self, problems: &mut Problems) {
        self.places.names = Names::with_capacity(self.targets.len());
        for (at, Target { kind, settings, .. }) in self.targets.iter().enumerate() {
            if problems.is_full() {
                return;
            }
            let name = settings.name();
            if let Some(key) = setting::missing(kind.keys, &settings.entries) {
                problems.push(
                    settings
                        .problem("", format_args!("`{name}` needs `{}`", key.name))
                        .help(key.about),
                );
            }
            if let Some(first) = self.places.names.insert(name, at) {
                let first = &self.targets[first].settings.span;
                let message = format!(
                    "two targets are named `{name}`, so both would be delivered to out/{name}"
                );
                let place = first
                    .iter()
                    .map(|span| format!("; the other is at {span:?}"))
                    .collect::<String>();
                problems
                    .push(settings.problem("", message).help(format_args!("rename one{place}")));
            }
        }
    }
}
