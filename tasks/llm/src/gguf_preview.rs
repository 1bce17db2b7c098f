//! A GGUF model for a command that builds nothing. Of one that is still on the hub, only the headers
//! are fetched.
//!
//! A part of a file cannot be held against the file's hash. So nothing is remembered of these headers,
//! and no node may run on such a model: its tensors have names, types and shapes, but no values.

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Blob, Digest, Fetch, Source, Store};
use mlkiln_gguf::split;
use mlkiln_hub::{HubFile, Spec};
use mlkiln_plan::{NotDownloaded, Planner};

use crate::checkpoint::directory::{Directory, PinnedFile};
use crate::checkpoint::stored;
use crate::gguf::{Gguf, Part};
use crate::location::Location;

/// A file on the hub that can be read only if it has been downloaded already.
struct IfDownloaded(Arc<HubFile>);

impl Fetch for IfDownloaded {
    fn fetch(&self) -> Result<PathBuf> {
        ensure!(self.0.is_downloaded(), NotDownloaded { size: self.0.size });
        self.0.fetch()
    }
}

/// Opens the model that `file` holds or is a part of, once for all targets. It lies in the folder of
/// `location`, and messages call it `name`.
pub fn open(planner: &Planner, location: &Location, file: &str, name: &str) -> Result<Arc<Gguf>> {
    let directory = &location.directory;
    planner.shared(&format!("preview of {name} {}", directory.identity()), || {
        let names = split::parts(file);
        let on_hub = files_on_hub(planner, &location.written, &names)?;
        if on_hub.len() < names.len() || opens_without_download(planner, &names, &on_hub) {
            return Gguf::open(directory, file, name);
        }
        let read = |index: usize| {
            peek_part(&directory.store, &on_hub, index)
                .with_context(|| directory.unusable(&names[index]))
        };
        let parts = (0..names.len()).map(read).collect::<Result<_>>()?;
        Gguf::of_parts(directory, &names, name, parts, |source| Ok(source.clone()))
    })
}

/// The files with these `names` that the hub has beside the one that is `written` so. A file from
/// elsewhere has none.
fn files_on_hub(planner: &Planner, written: &str, names: &[String]) -> Result<Vec<Arc<HubFile>>> {
    let Some(spec) = Spec::parse(written).transpose()? else { return Ok(Vec::new()) };
    let snapshot = mlkiln_hub::snapshot(planner, &spec)?;
    let folder = spec.path().unwrap_or_default().trim_end_matches(|letter| letter != '/');
    Ok(names.iter().filter_map(|name| snapshot.file(&format!("{folder}{name}")).cloned()).collect())
}

/// Whether the `files` with these `names` are on this machine, or a cache has their index.
fn opens_without_download(planner: &Planner, names: &[String], files: &[Arc<HubFile>]) -> bool {
    let pinned = |file: &Arc<HubFile>| PinnedFile {
        id: file.id(),
        size: file.size,
        origin: Arc::new(IfDownloaded(file.clone())),
    };
    let files = names.iter().cloned().zip(files.iter().map(pinned)).collect();
    let opened = Gguf::open(&Directory::pinned(planner, "", files), &names[0], "");
    !opened.is_err_and(|error| error.is::<NotDownloaded>())
}

/// Reads the header of the file at this `index` of a model's `files`.
fn peek_part(store: &Store, files: &[Arc<HubFile>], index: usize) -> Result<Part<Source>> {
    let file = &files[index];
    // The file's first bytes, as far as they have been fetched. They hold the vocabulary.
    let start = RefCell::new(Vec::new());
    let read = |range: Range<u64>| {
        let bytes = file.peek(range.clone())?;
        let mut start = start.borrow_mut();
        if range.start == start.len() as u64 {
            start.extend(&bytes);
        }
        Ok(bytes)
    };
    let source = |range: &Range<u64>| {
        let size = range.end - range.start;
        if range.start == 0 {
            let mut header = start.take();
            header.truncate(size as usize);
            return stored::made(store, Blob::of(&header), move || Ok(header.clone()));
        }
        let digest = Digest::of_value("tensor on the hub", &(file.id(), range));
        stored::made(store, Blob { digest, size }, move || bail!(NotDownloaded { size }))
    };
    let slice = |ranges: &[Range<u64>]| Ok(ranges.iter().map(source).collect());
    Part::read(read, file.size, index, files.len(), slice)
}
