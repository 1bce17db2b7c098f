//! Bmodels in the store.
//!
//! A stored bmodel is a [`Content`] whose first blob is the header with the tables. The others make
//! up its binary sections, each padded to a page, and a section of weights has about one for each
//! tensor. So a tensor and the kernel module are stored once, however many bmodels hold them, and a
//! bmodel can be renamed or combined without reading them.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use mlkiln_bmodel::{Bmodel, Net, Port, Span, Stage, Table};
use mlkiln_bmodel::{DynamicProgram, padding, write_head};
use mlkiln_cache::{Content, Store};

use crate::section::{Location, Section, SectionWriter, blob_boundaries};

/// How many bytes of a binary section are copied into the store at a time.
const COPY_BUFFER_SIZE: usize = 256 << 10;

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
        stored.insert(span, Section { blobs: vec![store.put(&bytes)?], size: span.size });
    }
    let divided = |weights: &Table<Span>| {
        Some((*weights.binary("binary_coeff")?, blob_boundaries(&Location::all(weights))))
    };
    let boundaries: HashMap<_, _> = weight_tables(bmodel.root()).filter_map(divided).collect();
    bmodel.root().map(&mut |&span| {
        if span.size == 0 || Some(span) == except {
            return Ok(Section::default());
        }
        if let Some(section) = stored.get(&span) {
            return Ok(section.clone());
        }
        let boundaries = boundaries.get(&span).map_or(&[][..], Vec::as_slice);
        let mut writer = SectionWriter::new(store, boundaries, 0);
        for done in (0..span.size).step_by(buffer.len()) {
            let count = (span.size - done).min(buffer.len() as u64) as usize;
            file.file().read_exact_at(&mut buffer[..count], bmodel.offset(span) + done)?;
            writer.write_all(&buffer[..count])?;
        }
        let section = Section { blobs: writer.finish()?, size: span.size };
        stored.insert(span, section.clone());
        Ok(section)
    })
}

/// The tensors in the weights of a bmodel's first stage.
pub(crate) fn locations<B>(root: &Table<B>) -> Vec<Location> {
    weight_tables(root).next().map(Location::all).unwrap_or_default()
}

/// The table that describes the weights, of each stage of each net.
fn weight_tables<B>(root: &Table<B>) -> impl Iterator<Item = &Table<B>> {
    let stages = root.tables("net").iter().flat_map(|net| net.tables("parameter"));
    stages.flat_map(|stage| stage.tables("coeff_mem"))
}

/// The tables of a stored bmodel, with the blobs behind each binary section.
pub(crate) fn edit(store: &Store, content: &Content) -> Result<Table<Section>> {
    let bmodel = load(store, content)?;
    let starts = content.sections.iter().scan(0, |end, blob| {
        *end += blob.size;
        Some(*end - blob.size)
    });
    let starts: Vec<u64> = starts.collect();
    bmodel.root().map(&mut |&span| {
        if span.size == 0 {
            return Ok(Section::default());
        }
        let offset = bmodel.offset(span);
        let [first, end] =
            [offset, offset + span.size].map(|at| starts.partition_point(|&start| start < at));
        ensure!(
            starts.get(first) == Some(&offset),
            "a stored bmodel is not divided into its sections"
        );
        Ok(Section { blobs: content.sections[first..end].to_vec(), size: span.size })
    })
}

/// Lays out a bmodel, each distinct section once, and stores its tables. No section is read.
pub(crate) fn save(store: &Store, root: Table<Section>) -> Result<Content> {
    let mut blobs = Vec::new();
    let mut starts = HashMap::from([(Vec::new(), 0)]);
    let mut end = 0;
    let placed = root.map(&mut |section| {
        let start = *starts.entry(section.blobs.clone()).or_insert_with(|| {
            let start = end;
            blobs.extend(&section.blobs);
            end += section.content().size();
            start
        });
        Ok(Span { start, size: section.size })
    })?;
    blobs.insert(0, store.put(&write_head(placed, end)?)?);
    Ok(Content::new(blobs))
}
