//! Bmodels in the store.
//!
//! A stored bmodel is a [`Content`] whose first section is the header with the tables, and whose
//! other sections are its binaries, each padded to a page. So weights and the kernel module are
//! stored once, however many bmodels hold them, and a bmodel can be renamed or combined without
//! reading them.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
pub use mlkiln_bmodel::{Bmodel, Net, Port, Span, Stage, Table};
use mlkiln_bmodel::{DynamicProgram, padding, write_head};
use mlkiln_cache::{Blob, Content, Store};

/// How many bytes of a binary section are copied into the store at a time.
const COPY_BUFFER_SIZE: usize = 256 << 10;

/// A binary section in the store.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Section {
    /// The bytes and their padding; none if there are no bytes.
    pub blob: Option<Blob>,
    /// The length in bytes, without the padding.
    pub size: u64,
}

/// Stores the bmodel file at `path` in sections. Its creation time becomes the epoch, and the
/// bytes that the compiler left uninitialised become zeros.
pub fn import(store: &Store, path: &Path) -> Result<Content> {
    save(store, import_sections(store, &Bmodel::open(path)?, path, None)?)
}

/// Reads the tables of a bmodel that [`import`] or one of this crate's nodes stored.
pub fn load(store: &Store, content: &Content) -> Result<Bmodel> {
    let head = store.read(*content.sections.first().context("a stored bmodel is empty")?)?;
    Bmodel::read(&head[..], content.size()).context("a stored bmodel cannot be read")
}

/// Copies the binary sections of `bmodel`, which was read from `path`, into the store. The section
/// at `except` becomes empty instead.
pub(crate) fn import_sections(
    store: &Store,
    bmodel: &Bmodel,
    path: &Path,
    except: Option<Span>,
) -> Result<Table<Section>> {
    let file = fs_err::File::open(path)?;
    let mut buffer = vec![0; COPY_BUFFER_SIZE];
    let mut stored = HashMap::new();
    for program in DynamicProgram::all(bmodel.root()) {
        let span = program.span;
        let mut bytes = vec![0; span.size as usize];
        file.file().read_exact_at(&mut bytes, bmodel.offset(span))?;
        program.clear_uninitialised(&mut bytes);
        bytes.extend(padding(span.size));
        stored.insert(span, Section { blob: Some(store.put(&bytes)?), size: span.size });
    }
    bmodel.root().map(&mut |&span| {
        if span.size == 0 || Some(span) == except {
            return Ok(Section::default());
        }
        if let Some(&section) = stored.get(&span) {
            return Ok(section);
        }
        let mut writer = store.writer()?;
        for done in (0..span.size).step_by(buffer.len()) {
            let count = (span.size - done).min(buffer.len() as u64) as usize;
            file.file().read_exact_at(&mut buffer[..count], bmodel.offset(span) + done)?;
            writer.write_all(&buffer[..count])?;
        }
        writer.write_all(padding(span.size))?;
        let section = Section { blob: Some(writer.finish()?), size: span.size };
        stored.insert(span, section);
        Ok(section)
    })
}

/// The tables of a stored bmodel, with the blob behind each binary section.
pub(crate) fn edit(store: &Store, content: &Content) -> Result<Table<Section>> {
    let bmodel = load(store, content)?;
    let starts = content.sections.iter().scan(0, |end, blob| {
        *end += blob.size;
        Some((*end - blob.size, *blob))
    });
    let blobs: HashMap<u64, Blob> = starts.collect();
    bmodel.root().map(&mut |&span| {
        if span.size == 0 {
            return Ok(Section::default());
        }
        let blob = blobs.get(&bmodel.offset(span)).filter(|blob| blob.size >= span.size);
        let blob = blob.context("a stored bmodel is not divided into its sections")?;
        Ok(Section { blob: Some(*blob), size: span.size })
    })
}

/// Lays out a bmodel, each distinct section once, and stores its tables. No section is read.
pub(crate) fn save(store: &Store, root: Table<Section>) -> Result<Content> {
    let mut sections = Vec::new();
    let mut starts = HashMap::new();
    let mut end = 0;
    let placed = root.map(&mut |section| {
        let start = section.blob.map_or(0, |blob| {
            *starts.entry(blob).or_insert_with(|| {
                sections.push(blob);
                end += blob.size;
                end - blob.size
            })
        });
        Ok(Span { start, size: section.size })
    })?;
    sections.insert(0, store.put(&write_head(placed, end)?)?);
    Ok(Content::new(sections))
}
