//! Which results each project has used, so that its budget can cover its own and no other's.
//!
//! These lists are indexes. A result that is on none is covered by the whole cache's budget alone.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use crate::layout::{Layout, PROJECTS, USES};
use crate::table::encode_table;
use crate::{CacheKey, Store, load_table, write_atomically};

const LIST_FORMAT: &str = "used results 1";
const SUMMARY_FORMAT: &str = "summary of used results 2";

/// The file in a project's folder in the cache that holds the path of its Build.toml's folder.
const PROJECT_PATH: &str = "path";

/// A project's results, and their number when those that had left the cache were last struck off.
type List = (HashSet<CacheKey>, usize);

impl Store {
    /// Notes that a build of `project` has used the results of `keys`.
    pub fn note_uses(&self, project: &Path, keys: &[CacheKey]) -> Result<()> {
        let path = self.layout().of_project(USES, project);
        // A build that repeats the last one reads only this sum, which ignores the keys' order.
        let number = |key: &CacheKey| {
            u128::from_le_bytes(*key.0.as_bytes().first_chunk().expect("a digest has 32 bytes"))
        };
        let summary = keys.iter().map(number).fold(0, u128::wrapping_add);
        let summary_path = path.with_extension("last");
        if load_table(&summary_path, SUMMARY_FORMAT) == Some(summary) {
            return Ok(());
        }
        let _only_writer = self.lock(CacheKey::of("uses", &path.file_name()))?;
        let (mut used, mut checked): List = load_table(&path, LIST_FORMAT).unwrap_or_default();
        if used.len() > 2 * checked.max(keys.len()) {
            used.retain(|&key| self.layout().results.size_of(key.0).is_some());
            checked = used.len();
        }
        used.extend(keys);
        let name = self.project_folder(project).join(PROJECT_PATH);
        write_atomically(&name, project.as_os_str().as_bytes())?;
        self.save_for_all_users(&path, LIST_FORMAT, &(used, checked))?;
        self.save_for_all_users(&summary_path, SUMMARY_FORMAT, &summary)
    }

    /// The folder of each project that this user has built, with the results that it has used.
    pub fn projects(&self) -> Vec<(PathBuf, HashSet<CacheKey>)> {
        let folders = self.layout().root.join(PROJECTS).read_dir().into_iter().flatten().flatten();
        let project = |folder: std::fs::DirEntry| {
            let path = std::fs::read(folder.path().join(PROJECT_PATH)).ok()?;
            let path = PathBuf::from(OsString::from_vec(path));
            let list: List = load_table(&self.layout().of_project(USES, &path), LIST_FORMAT)?;
            (self.project_folder(&path) == folder.path()).then_some((path, list.0))
        };
        folders.filter_map(project).collect()
    }

    fn save_for_all_users(&self, path: &Path, format: &str, table: &impl Serialize) -> Result<()> {
        let (staged, mut file) = self.new_file()?;
        file.write_all(&encode_table(format, table)?)?;
        Ok(self.layout().publish(&staged, path)?)
    }
}

/// The results that `project` has used, and no other project has.
pub(crate) fn own_results(layout: &Layout, project: &Path) -> HashSet<CacheKey> {
    let read = |path: &Path| load_table::<List>(path, LIST_FORMAT).unwrap_or_default().0;
    let own_list = layout.of_project(USES, project);
    let mut own = read(&own_list);
    let lists = layout.root.join(USES).read_dir().into_iter().flatten().flatten();
    for list in lists.map(|entry| entry.path()).filter(|list| *list != own_list) {
        for key in read(&list) {
            own.remove(&key);
        }
    }
    own
}
