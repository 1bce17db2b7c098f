//! The bmodel file format: a 64-byte header, a flatbuffer of tables, and binary sections.
//!
//! In the store a bmodel is a [`Content`] whose first section is the header with the tables, and
//! whose other sections are its binaries, each padded to a page. So weights and the kernel module
//! are stored once, however many bmodels hold them, and a bmodel can be renamed or combined without
//! reading them. The creation time is always the epoch.

mod combine;
mod difference;
mod flatbuffer;
mod net;
mod schema;
mod table;

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Blob, Content, Store};

pub(crate) use combine::combine;
pub(crate) use difference::differences;
pub use net::{Net, Port, Stage};
pub use table::Table;
use table::{Value, little_endian};

const MAGIC: u64 = 0xFF55_AAEE;
const HEADER_SIZE: usize = 64;
/// The compiler starts every binary section, and every tensor among the weights, on such a boundary.
pub(crate) const PAGE: u64 = 4096;
/// A model of a thousand nets has about 5 MB of tables.
const MAX_TABLES_SIZE: u64 = 128 << 20;
const EPOCH: &[u8] = b"Thu Jan  1 00:00:00 1970\n";

/// A binary section of a file, counted from the end of the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Where it starts.
    pub start: u64,
    /// Its length.
    pub size: u64,
}

/// A binary section in the store.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Section {
    /// The bytes and their padding; none if there are no bytes.
    pub blob: Option<Blob>,
    pub size: u64,
}

/// The tables of a bmodel: all that it says about itself, without its binary sections.
#[derive(Clone, Debug)]
pub struct Bmodel {
    root: Table<Span>,
    binaries_start: u64,
}

impl Bmodel {
    /// Reads the tables of a file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = fs_err::File::open(path)?;
        let read = |size| {
            let mut bytes = vec![0; size];
            file.file().read_exact_at(&mut bytes, 0)?;
            Ok(bytes)
        };
        Self::parse(file.metadata()?.len(), read)
            .with_context(|| format!("{} is not a bmodel that mlkiln can read", path.display()))
    }

    /// Reads the tables of a bmodel that one of this crate's nodes gave.
    pub fn load(store: &Store, content: &Content) -> Result<Self> {
        let head = store.read(*content.sections.first().context("a stored bmodel is empty")?)?;
        let read = |size| Ok(head.get(..size).context("its tables are cut short")?.to_vec());
        Self::parse(content.size(), read).context("a stored bmodel cannot be read")
    }

    /// `read` gives so many bytes from the start of a file of `length` bytes.
    fn parse(length: u64, read: impl Fn(usize) -> Result<Vec<u8>>) -> Result<Self> {
        ensure!(length >= HEADER_SIZE as u64, "it is shorter than a bmodel's header");
        let header = read(HEADER_SIZE)?;
        let [magic, header_size, tables_size] =
            [0, 4, 8].map(|at| little_endian(&header[at..at + 4]));
        let binaries_size = little_endian(&header[12..20]);
        ensure!(magic == MAGIC, "it does not start with a bmodel's magic number");
        ensure!(
            header_size == HEADER_SIZE as u64,
            "its header has {header_size} bytes, not {HEADER_SIZE}"
        );
        ensure!(
            tables_size <= MAX_TABLES_SIZE,
            "its tables are above the limit of {MAX_TABLES_SIZE} bytes"
        );
        let binaries_start = header_size + tables_size;
        let expected = binaries_start.saturating_add(binaries_size);
        ensure!(length >= expected, "it is cut short: it has {length} of {expected} bytes");
        let root =
            flatbuffer::read(&read(binaries_start as usize)?[HEADER_SIZE..], &schema::MODEL)?;
        let root = root.map(&mut |span| {
            let end = span.start.saturating_add(span.size);
            ensure!(span.size == 0 || end <= binaries_size, "a section lies outside the file");
            Ok(*span)
        })?;
        Ok(Self { root, binaries_start })
    }

    /// The root table, for what the other methods do not tell.
    pub fn root(&self) -> &Table<Span> {
        &self.root
    }

    /// The chip, as the file spells it: `BM1684X`.
    pub fn chip(&self) -> String {
        self.root.text("chip")
    }

    /// The version of the format and of the compiler.
    pub fn version(&self) -> String {
        self.root.text("version")
    }

    /// The nets, in file order.
    pub fn nets(&self) -> Vec<Net> {
        self.root.tables("net").iter().map(Net::of).collect()
    }

    /// Where `span` starts in the file.
    pub fn offset(&self, span: Span) -> u64 {
        self.binaries_start + span.start
    }

    /// Copies the binary sections from `path`, the file that these tables were read from, into the
    /// store. The one at `except` becomes empty instead.
    pub(crate) fn import(
        &self,
        store: &Store,
        path: &Path,
        except: Option<Span>,
    ) -> Result<Table<Section>> {
        let file = fs_err::File::open(path)?;
        let mut buffer = vec![0; 256 << 10];
        let mut stored = HashMap::new();
        self.root.map(&mut |&span| {
            if span.size == 0 || Some(span) == except {
                return Ok(Section::default());
            }
            if let Some(&section) = stored.get(&span) {
                return Ok(section);
            }
            let mut writer = store.writer()?;
            for done in (0..span.size).step_by(buffer.len()) {
                let count = (span.size - done).min(buffer.len() as u64) as usize;
                file.file().read_exact_at(&mut buffer[..count], self.offset(span) + done)?;
                writer.write_all(&buffer[..count])?;
            }
            writer.write_all(padding(span.size))?;
            let section = Section { blob: Some(writer.finish()?), size: span.size };
            stored.insert(span, section);
            Ok(section)
        })
    }
}

/// What linking changes in a bmodel of one net.
impl Table<Section> {
    pub(crate) fn set_net_name(&mut self, name: &str) {
        self.tables_mut("net")
            .iter_mut()
            .for_each(|net| net.set("name", Value::Bytes(name.into())));
    }

    pub(crate) fn set_coefficients(&mut self, section: Section, check_code: &[u8]) {
        let stages = self.tables_mut("net").iter_mut().flat_map(|net| net.tables_mut("parameter"));
        for weights in stages.flat_map(|stage| stage.tables_mut("coeff_mem")) {
            weights.set("binary_coeff", Value::Binaries(vec![section]));
            weights.set("check_code", Value::Bytes(check_code.into()));
        }
    }

    pub(crate) fn replace_texts(&mut self, replace: impl Fn(&[u8]) -> Vec<u8>) {
        self.edit_fields(&mut |_, kind, value| {
            if let (schema::Kind::Text, Some(Value::Bytes(text))) = (kind, value) {
                *text = replace(text);
            }
        });
    }
}

/// Stores the bmodel file at `path` in sections, with its creation time normalised.
pub fn import(store: &Store, path: &Path) -> Result<Content> {
    save(store, Bmodel::open(path)?.import(store, path, None)?)
}

/// The tables of a stored bmodel, with the blob behind each binary section.
pub(crate) fn edit(store: &Store, content: &Content) -> Result<Table<Section>> {
    let bmodel = Bmodel::load(store, content)?;
    let starts = content.sections.iter().scan(0, |end, blob| {
        *end += blob.size;
        Some((*end - blob.size, *blob))
    });
    let blobs: HashMap<u64, Blob> = starts.collect();
    bmodel.root.map(&mut |&span| {
        if span.size == 0 {
            return Ok(Section::default());
        }
        let blob = blobs.get(&bmodel.offset(span)).filter(|blob| blob.size >= span.size);
        let blob = blob.context("a stored bmodel is not divided into its sections")?;
        Ok(Section { blob: Some(*blob), size: span.size })
    })
}

/// Lays out a bmodel, each distinct section once, and stores its tables. No section is read.
pub(crate) fn save(store: &Store, mut root: Table<Section>) -> Result<Content> {
    root.set("time", Value::Bytes(EPOCH.to_vec()));
    let (mut sections, mut starts, mut end) = (Vec::new(), HashMap::new(), 0u64);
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
    let mut tables = flatbuffer::write(&placed);
    tables.extend(padding((HEADER_SIZE + tables.len()) as u64));
    ensure!(
        tables.len() as u64 <= MAX_TABLES_SIZE,
        "the bmodel's tables would exceed {MAX_TABLES_SIZE} bytes"
    );
    let mut head =
        [MAGIC as u32, HEADER_SIZE as u32, tables.len() as u32].map(u32::to_le_bytes).concat();
    head.extend(end.to_le_bytes());
    head.resize(HEADER_SIZE, 0);
    head.extend(tables);
    sections.insert(0, store.put(&head)?);
    Ok(Content::new(sections))
}

/// The zeros that take `size` bytes to the next page.
pub(crate) fn padding(size: u64) -> &'static [u8] {
    static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];
    &ZEROS[..(size.next_multiple_of(PAGE) - size) as usize]
}

#[cfg(test)]
mod tests;
