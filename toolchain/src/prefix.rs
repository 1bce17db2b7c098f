//! Reads which packages a Python environment holds from its folders, without starting it.

use std::path::{Path, PathBuf};

/// The folders in which pip installs for the Python whose prefix is `prefix`.
pub(crate) fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let pythons = ["local/lib", "lib"].into_iter().flat_map(|lib| entries(&prefix.join(lib)));
    let pythons = pythons.filter(|path| name_of(path).starts_with("python3"));
    let sites = pythons.flat_map(|dir| [dir.join("site-packages"), dir.join("dist-packages")]);
    sites.filter(|site| site.is_dir()).collect()
}

/// `NAME-VERSION` of each distribution in `site`, sorted.
pub(crate) fn distributions(site: &Path) -> Vec<String> {
    let name = |path: PathBuf| Some(name_of(&path).strip_suffix(".dist-info")?.to_lowercase());
    entries(site).into_iter().filter_map(name).collect()
}

/// The version of the package `name` among the results of [`distributions`].
pub(crate) fn version_in(distributions: &[String], name: &str) -> Option<String> {
    let version = |entry: &String| Some(entry.strip_prefix(name)?.strip_prefix('-')?.to_owned());
    distributions.iter().find_map(version)
}

/// What `dir` holds, sorted; nothing if it cannot be read.
pub(crate) fn entries(dir: &Path) -> Vec<PathBuf> {
    let found = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
