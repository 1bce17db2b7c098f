//! ModelScope's list of a revision's files, which also tells the commit.

use anyhow::{Context, Result, ensure};
use mlkiln_http::escape;
use serde::Deserialize;

use crate::checksum::Checksum;
use crate::listing::ListedFile;
use crate::spec::is_hex;

/// The server cuts a list off at this many entries, and does not say so.
const MOST_ENTRIES: usize = 3000;

/// The answer at [`listing_url`].
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Listing {
    data: Option<Data>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    files: Option<Vec<Entry>>,
    latest_committer: Option<Commit>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Commit {
    short_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Entry {
    path: String,
    r#type: String,
    size: u64,
    sha256: String,
    /// The commit that last changed the entry, and its time.
    revision: String,
    committed_date: i64,
}

pub(crate) fn listing_url(endpoint: &str, repo: &str, revision: &str) -> String {
    format!(
        "{endpoint}/api/v1/models/{repo}/repo/files?Revision={}&Recursive=True",
        escape(revision)
    )
}

pub(crate) fn file_url(endpoint: &str, repo: &str, commit: &str, name: &str) -> String {
    format!("{endpoint}/api/v1/models/{repo}/repo?Revision={commit}&FilePath={}", escape(name))
}

impl Listing {
    /// The commit of `revision`, and its files.
    pub fn read(self, repo: &str, revision: &str) -> Result<(String, Vec<ListedFile>)> {
        let Data { files, latest_committer } =
            self.data.with_context(|| format!("ModelScope has no model {repo} at `{revision}`"))?;
        let entries = files.unwrap_or_default();
        ensure!(!entries.is_empty(), "{repo} has no files at `{revision}`; check what follows `@`");
        ensure!(
            entries.len() < MOST_ENTRIES,
            "{repo} has {MOST_ENTRIES} files or more; download what you need, and name that folder"
        );
        // Only a short form of the newest commit is given. If that commit only removed files, no
        // entry names it, and the newest commit that one does name has the same bytes for the rest.
        let short = latest_committer.map(|commit| commit.short_id).filter(|id| !id.is_empty());
        let rank = |entry: &&Entry| {
            (short.as_ref().is_some_and(|id| entry.revision.starts_with(id)), entry.committed_date)
        };
        let newest = entries.iter().max_by_key(rank).map(|entry| &*entry.revision);
        let commit = [Some(revision), newest].into_iter().flatten().find(|id| is_hex(id, 40));
        let commit =
            commit.with_context(|| format!("ModelScope gave no commit for {repo}"))?.to_owned();
        let listed = |Entry { path, size, sha256, .. }| {
            let checksum = Checksum::from_hex(&sha256).filter(|_| is_hex(&sha256, 64));
            let checksum =
                checksum.with_context(|| format!("ModelScope gave no hash for {path:?}"))?;
            ListedFile::new(path, size, checksum)
        };
        let files = entries.into_iter().filter(|entry| entry.r#type == "blob").map(listed);
        Ok((commit, files.collect::<Result<_>>()?))
    }
}
