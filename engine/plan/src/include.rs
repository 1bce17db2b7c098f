//! The files that `include` names, and the search for the Build.toml that includes another.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::Glob;
use walkdir::WalkDir;

use crate::document::FILE_NAME;
use crate::place::{OUT, absolute};
use crate::problem::Problem;
use crate::setting::Type;
use crate::span::Document;
use crate::value::{Entry, Value, take};

/// The Build.toml files that a command finds from its folder.
pub(crate) struct Found {
    /// The project's folder, without links.
    pub(crate) root: PathBuf,
    /// The folder of the nearest Build.toml, as seen from `root`. It is empty for the root's own.
    pub(crate) here: String,
}

/// Finds the nearest Build.toml at or above `start`, and the one above that includes it, if any.
pub(crate) fn find_root(start: &Path) -> Result<Found, Problem> {
    let start = start
        .canonicalize()
        .map_err(|error| Problem::new(format_args!("cannot enter {}: {error}", start.display())))?;
    let mut folders = start.ancestors().filter(|folder| has_build_file(folder));
    let nearest = folders.next().ok_or_else(|| {
        Problem::new(format_args!("there is no {FILE_NAME} in {} or above it", start.display()))
            .help("write one with `mlkiln init MODEL`, or name its folder with -C")
    })?;
    let nearest_file = nearest.join(FILE_NAME);
    for root in folders.filter(|folder| !is_a_strangers(folder, nearest)) {
        if includes(root, &nearest_file)? {
            return Ok(Found { root: root.to_owned(), here: folder_of(root, &nearest_file) });
        }
    }
    Ok(Found { root: nearest.to_owned(), here: String::new() })
}

/// Whether the Build.toml in `root` includes `file`.
fn includes(root: &Path, file: &Path) -> Result<bool, Problem> {
    let path = root.join(FILE_NAME);
    let document = Document::read(&path, path.display().to_string()).ok();
    let Some(document) = document.filter(|document| document.text.contains("include")) else {
        return Ok(false);
    };
    let Some(patterns) = take(&mut Arc::new(document).parse()?, "include") else {
        return Ok(false);
    };
    let file = file.canonicalize().ok();
    let patterns = patterns.value.items().iter().filter_map(Value::as_text);
    let mut included = patterns.flat_map(|pattern| matching_files(root, pattern));
    Ok(included.any(|path| path.canonicalize().ok() == file))
}

/// Whether `folder` is one such as /tmp, and another user than `project`'s put a Build.toml there.
fn is_a_strangers(folder: &Path, project: &Path) -> bool {
    let owner = |folder: &Path| folder.join(FILE_NAME).symlink_metadata().ok().map(|it| it.uid());
    folder.metadata().is_ok_and(|found| found.mode() & 0o1002 == 0o1002)
        && owner(folder) != owner(project)
}

/// The top-level entries of the files that `include` names.
pub(crate) fn include(root: &Path, mut patterns: Value) -> Result<Vec<Entry>, Problem> {
    Type::List(&Type::Path).check("include", &mut patterns)?;
    let mut seen = HashSet::from([root.join(FILE_NAME)]);
    let mut entries = Vec::new();
    for pattern in patterns.items() {
        let written = pattern.as_text().unwrap_or_default();
        let paths = matching_files(root, written);
        if paths.is_empty() {
            let problem =
                Problem::at(&pattern.span, format_args!("there is no file `{written}` to include"));
            return Err(problem.help(format_args!("paths are relative to {FILE_NAME}")));
        }
        for path in paths {
            let itself = path == root.join(FILE_NAME);
            if !itself && seen.insert(path.canonicalize().unwrap_or(path.clone())) {
                let name = path.strip_prefix(root).unwrap_or(&path).display().to_string();
                let folder = folder_of(root, &path);
                let document = Document { folder, ..Document::read(&path, name)? };
                entries.extend(Arc::new(document).parse()?);
            }
        }
    }
    Ok(entries)
}

/// The folder of the nearest Build.toml at or above `file`, as seen from `root`. A file outside
/// the project has the root's.
fn folder_of(root: &Path, file: &Path) -> String {
    let inside = mlkiln_cache::TreePath::below(root, file).ok();
    let mut folders = inside.iter().flat_map(|path| path.folders().rev());
    folders.find(|folder| has_build_file(&root.join(folder))).unwrap_or_default().to_owned()
}

fn has_build_file(folder: &Path) -> bool {
    folder.join(FILE_NAME).symlink_metadata().is_ok()
}

/// The file `written`, or else those that it matches, sorted. A wildcard takes no hidden name, and
/// does not lead into the root's `out/`.
fn matching_files(root: &Path, written: &str) -> Vec<PathBuf> {
    let whole = absolute(root, written);
    if whole.exists() {
        return vec![whole];
    }
    let (start, pattern) = match written.split_once('/') {
        Some(("", rest)) => (PathBuf::from("/"), rest),
        Some(("~", rest)) => (absolute(root, "~"), rest),
        _ => (root.to_owned(), written),
    };
    let out = root.join(OUT);
    let is_visible = |entry: &walkdir::DirEntry| {
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        entry.depth() == 0 || !(is_hidden || entry.path() == out)
    };
    let mut paths = vec![start];
    for component in pattern.split('/').filter(|component| !matches!(*component, "" | ".")) {
        let matcher = Glob::new(component).map(|glob| glob.compile_matcher());
        let matches = |folder: PathBuf| -> Vec<PathBuf> {
            let walk = WalkDir::new(&folder).follow_links(true);
            let literal = folder.join(component);
            if component == "**" {
                let all = walk.into_iter().filter_entry(is_visible).flatten();
                all.filter(|it| it.file_type().is_dir()).map(|it| it.into_path()).collect()
            } else if literal.exists() || !component.contains(crate::names::WILDCARDS) {
                Vec::from_iter(literal.exists().then_some(literal))
            } else {
                let entries = walk.min_depth(1).max_depth(1).into_iter().flatten();
                let fits = |entry: &walkdir::DirEntry| {
                    matcher.as_ref().is_ok_and(|matcher| matcher.is_match(entry.file_name()))
                };
                entries.filter(is_visible).filter(fits).map(|it| it.into_path()).collect()
            }
        };
        paths = paths.into_iter().flat_map(matches).collect();
    }
    paths.retain(|path| !path.is_dir());
    paths.sort();
    paths
}
