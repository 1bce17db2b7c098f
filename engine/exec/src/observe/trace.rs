//! The files that one job has used so far.
//!
//! Each path is followed link by link while its call waits, so the trace holds what the job is
//! about to see, also through a link that the job makes and removes again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{File, FileType, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::access::{Access, Observation, Seen, Use, list_folder};
use super::exempt::{is_bytecode, is_c_librarys, is_kernels, is_within, source_of_bytecode};

/// Linux gives up on a path after so many links.
const MAX_LINKS: usize = 40;

/// Linux follows so many `#!` lines in a row, and reads so many bytes of each.
const MAX_INTERPRETERS: usize = 5;
const MAX_INTERPRETER_LINE: u64 = 256;

/// A path without links, and what is there.
type Found = (PathBuf, Option<Metadata>);

struct Entry {
    /// What was there at the first use.
    metadata: Option<Metadata>,
    is_read: bool,
    names: Option<BTreeMap<OsString, FileType>>,
}

pub(crate) struct Trace {
    /// The thread whose call is being noted.
    pub(super) caller: u32,
    /// The folder that holds the private folders of this build's jobs.
    private: PathBuf,
    /// Programs whose content is in the key already, wherever they lie.
    programs: Vec<PathBuf>,
    entries: HashMap<OsString, Entry>,
    /// Outside folders whose paths hold no link.
    real_folders: HashSet<OsString>,
    /// What the job has changed or removed outside.
    written: HashSet<PathBuf>,
    /// Those of `written` that hold nothing from before the job.
    made: HashSet<PathBuf>,
    gave_up: Option<String>,
}

impl Trace {
    pub(crate) fn new(private: &Path, programs: Vec<PathBuf>) -> Self {
        Self {
            caller: 0,
            private: private.to_owned(),
            programs,
            entries: HashMap::new(),
            real_folders: private.ancestors().map(OsString::from).collect(),
            written: HashSet::new(),
            made: HashSet::new(),
            gave_up: None,
        }
    }

    /// Notes that the job may have read something that is not in the trace.
    pub(super) fn give_up(&mut self, why: String) {
        self.gave_up.get_or_insert(why);
    }

    pub(super) fn look(&mut self, path: &Path, follow: bool) {
        if !self.is_program(path) {
            let found = self.resolve(path, follow);
            self.enter(&found);
        }
    }

    /// Whether nothing was at `path` when it was last used, as far as the trace can be trusted.
    pub(super) fn has_as_missing(&self, path: &Path) -> bool {
        let entry = self.entries.get(path.as_os_str());
        self.gave_up.is_none() && entry.is_some_and(|entry| entry.metadata.is_none())
    }

    pub(super) fn read_link(&mut self, path: &Path) {
        let found = self.resolve(path, false);
        self.enter(&found);
    }

    pub(crate) fn read(&mut self, path: &Path) {
        if self.is_program(path) {
            return;
        }
        // Bytecode stands for its module, so it makes no difference whether a machine has it.
        let source = is_bytecode(path).then(|| source_of_bytecode(path)).flatten();
        let found = self.resolve(source.as_deref().unwrap_or(path), true);
        let kind = found.1.as_ref().map(Metadata::file_type);
        let Some(entry) = self.enter(&found) else { return };
        match kind {
            Some(kind) if kind.is_file() => entry.is_read = true,
            Some(kind) if !kind.is_dir() && !kind.is_symlink() => {
                self.give_up(format!("it read {}, which is a pipe or device", path.display()));
            }
            _ => {}
        }
    }

    /// Notes a program, and the interpreters that the kernel opens for it without a call.
    pub(super) fn execute(&mut self, path: &Path) {
        let mut program = path.to_owned();
        for _ in 0..MAX_INTERPRETERS {
            self.read(&program);
            let Some(interpreter) = interpreter_of(&program) else { return };
            program = Path::new(&format!("/proc/{}/cwd", self.caller)).join(interpreter);
        }
    }

    pub(crate) fn list(&mut self, folder: &Path) {
        let found = self.resolve(folder, true);
        if !self.is_exempt(&found.0) {
            let entry = self.entry(&found);
            if entry.names.is_none() {
                entry.names = Some(list_folder(&found.0, &BTreeSet::new()).unwrap_or_default());
            }
        }
    }

    /// Notes a write to a file, which `replaces` all that it held, or else may keep some.
    pub(super) fn write(&mut self, path: &Path, replaces: bool) {
        let found = self.resolve(path, true);
        self.change(found, replaces);
    }

    pub(super) fn make(&mut self, path: &Path) {
        match self.resolve(path, false) {
            found @ (_, None) => self.change(found, true),
            taken => drop(self.enter(&taken)),
        }
    }

    pub(super) fn remove(&mut self, path: &Path) {
        let found = self.resolve(path, false);
        if found.1.is_some() {
            self.change(found, false);
        }
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) {
        let (real, metadata) = self.resolve(from, false);
        if metadata.is_some_and(|found| found.is_dir()) && !self.is_exempt(&real) {
            self.give_up(format!("it moved the folder {}", real.display()));
        }
        self.read(from);
        self.remove(from);
        let found = self.resolve(to, false);
        self.change(found, true);
    }

    pub(crate) fn finish(self) -> Observation {
        if let Some(why) = self.gave_up {
            return Observation::Incomplete(why);
        }
        let mut written_in = HashMap::<&Path, Vec<&Path>>::new();
        for path in &self.written {
            written_in.entry(path.parent().unwrap_or(path)).or_default().push(path);
        }
        let mut accesses = Vec::new();
        for (path, entry) in self.entries {
            let path = PathBuf::from(path);
            let (used, seen) = match entry.names {
                Some(mut names) => {
                    let mut own = BTreeSet::new();
                    for file in written_in.get(&*path).into_iter().flatten() {
                        let name = file.file_name().unwrap_or_default();
                        names.remove(name);
                        own.extend(file.symlink_metadata().is_ok().then(|| name.to_owned()));
                    }
                    (Use::Listed(own), Seen::Names(names))
                }
                None if entry.is_read && self.written.contains(&path) => (Use::Read, Seen::Written),
                None if entry.is_read => (Use::Read, Seen::Metadata(entry.metadata)),
                None if self.written.contains(&path) || is_below_any(&path, &self.made) => continue,
                None => (Use::Looked, Seen::Metadata(entry.metadata)),
            };
            accesses.push(Access { path, used, seen });
        }
        Observation::Complete { accesses, wrote: !self.written.is_empty() }
    }

    fn change(&mut self, (path, metadata): Found, replaces: bool) {
        let target = if metadata.is_some() { &path } else { path.parent().unwrap_or(&path) };
        // A write that is going to fail makes nothing the job's own.
        if self.is_exempt(&path)
            || rustix::fs::access(target, rustix::fs::Access::WRITE_OK).is_err()
        {
            return;
        }
        if metadata.as_ref().is_some_and(Metadata::is_dir) {
            self.real_folders.retain(|folder| !is_within(folder.as_ref(), &path));
        }
        if replaces || metadata.is_none() {
            self.made.insert(path.clone());
        }
        self.written.insert(path);
    }

    /// The entry for a path, unless it stays out of the key.
    fn enter(&mut self, found: &Found) -> Option<&mut Entry> {
        let is_way_in = is_within(&self.private, &found.0);
        (!is_way_in && !self.is_exempt(&found.0)).then(|| self.entry(found))
    }

    fn entry(&mut self, (path, metadata): &Found) -> &mut Entry {
        let new = || Entry { metadata: None, is_read: false, names: None };
        let entry = self.entries.entry(path.into()).or_insert_with(new);
        // A job that waits for a file to appear depends on that file, not on its absence.
        if entry.metadata.is_none() {
            entry.metadata.clone_from(metadata);
        }
        entry
    }

    fn is_program(&self, path: &Path) -> bool {
        self.programs.iter().any(|program| program.as_os_str() == path.as_os_str())
    }

    fn is_exempt(&self, path: &Path) -> bool {
        is_within(path, &self.private)
            || is_kernels(path)
            || is_c_librarys(path)
            || is_bytecode(path)
            || is_below_any(path, &self.made)
    }

    /// Goes along the absolute `path` as the kernel will, and notes each link on the way.
    fn resolve(&mut self, path: &Path, follow: bool) -> Found {
        if is_c_librarys(path) {
            return (path.to_owned(), None);
        }
        let bytes = path.as_os_str().as_bytes();
        let follow = follow || bytes.ends_with(b"/") || bytes.ends_with(b"/.");
        let is_real = |folder: &&Path| self.real_folders.contains(folder.as_os_str());
        let start = path.ancestors().skip(1).find(is_real).unwrap_or("/".as_ref());
        let mut real = start.to_owned();
        let mut rest = path.strip_prefix(start).unwrap_or(path).components();
        let mut after_link: PathBuf;
        let mut links = 0;
        while let Some(component) = rest.next() {
            match component {
                Component::CurDir => continue,
                Component::ParentDir => drop(real.pop()),
                Component::Normal(name)
                    if real.as_os_str() == "/proc" && (name == "self" || name == "thread-self") =>
                {
                    real.push(self.caller.to_string());
                }
                other => real.push(other),
            }
            let is_last = rest.as_path().as_os_str().is_empty();
            let Ok(metadata) = real.symlink_metadata() else {
                real.extend(rest);
                return (real, None);
            };
            if metadata.is_symlink()
                && (follow || !is_last)
                && links < MAX_LINKS
                && let Ok(destination) = real.read_link()
            {
                links += 1;
                self.enter(&(real.clone(), Some(metadata)));
                real.pop();
                after_link = destination.join(rest.as_path());
                rest = after_link.components();
            } else if is_last {
                return (real, Some(metadata));
            } else if metadata.is_dir() && !self.is_exempt(&real) {
                self.real_folders.insert(real.clone().into());
            }
        }
        let metadata = real.symlink_metadata().ok();
        (real, metadata)
    }
}

fn is_below_any(path: &Path, folders: &HashSet<PathBuf>) -> bool {
    !folders.is_empty() && path.ancestors().any(|folder| folders.contains(folder))
}

/// The program that the `#!` line of `script` names.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    let file = script.is_file().then(|| File::open(script))?.ok()?;
    file.take(MAX_INTERPRETER_LINE).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let word = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(word).into())
}
