//! The files that `include` names.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;

use crate::document::FILE_NAME;
use crate::place::absolute;
use crate::problem::Problem;
use crate::setting::Type;
use crate::span::Document;
use crate::value::{Entry, Value};

/// The top-level entries of the files that `include` names. A `*` may stand in a file's name.
pub(crate) fn include(root: &Path, mut patterns: Value) -> Result<Vec<Entry>, Problem> {
    Type::List(&Type::Path).check("include", &mut patterns)?;
    let mut seen = HashSet::from([root.join(FILE_NAME)]);
    let mut entries = Vec::new();
    for pattern in patterns.items() {
        let written = pattern.as_text().unwrap_or_default();
        let paths = matching_files(&absolute(root, written));
        if paths.is_empty() {
            let problem =
                Problem::at(&pattern.span, format_args!("there is no file `{written}` to include"));
            return Err(problem.help(format_args!("paths are relative to {FILE_NAME}")));
        }
        for path in paths
            .into_iter()
            .filter(|path| seen.insert(path.canonicalize().unwrap_or(path.clone())))
        {
            let name = path.strip_prefix(root).unwrap_or(&path).display().to_string();
            entries.extend(Document::read(&path, name)?.parse()?);
        }
    }
    Ok(entries)
}

/// The file `pattern`, or else the visible files that its last component matches, sorted.
fn matching_files(pattern: &Path) -> Vec<PathBuf> {
    if pattern.exists() {
        return vec![pattern.to_owned()];
    }
    let glob = pattern.file_name().and_then(|name| GlobBuilder::new(name.to_str()?).build().ok());
    let Some((folder, glob)) = pattern.parent().zip(glob) else { return Vec::new() };
    let (matcher, entries) =
        (glob.compile_matcher(), folder.read_dir().into_iter().flatten().flatten());
    let visible = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths: Vec<_> =
        visible.filter(|e| matcher.is_match(e.file_name())).map(|e| e.path()).collect();
    paths.sort();
    paths
}
