//! The head of a bmodel file: its header and its tables, which the binary sections follow.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::net::Net;
use crate::table::{Span, Table, Value, little_endian};
use crate::{flatbuffer, schema};

/// The compiler starts every binary section, and every tensor among the weights, at a multiple of
/// this many bytes.
pub const PAGE: u64 = 4096;

const MAGIC: u32 = 0xFF55_AAEE;
const HEADER_SIZE: usize = 64;
/// The limit on the size of the tables. A model of a thousand nets has about 5 MB of them.
const MAX_TABLES_SIZE: u64 = 128 << 20;
/// The creation time of every bmodel that is written, so that equal models have equal bytes.
pub(crate) const EPOCH: &[u8] = b"Thu Jan  1 00:00:00 1970\n";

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
        let length = file.metadata()?.len();
        Self::read(file, length)
            .with_context(|| format!("{} is not a bmodel that mlkiln can read", path.display()))
    }

    /// Reads the tables from the start of a file of `length` bytes. It reads nothing after them,
    /// and nothing after a header that is wrong.
    pub fn read(mut file: impl Read, length: u64) -> Result<Self> {
        ensure!(length >= HEADER_SIZE as u64, "it is shorter than a bmodel's header");
        let mut header = [0; HEADER_SIZE];
        file.read_exact(&mut header)?;
        let magic = little_endian(&header[..4]);
        let header_size = little_endian(&header[4..8]);
        let tables_size = little_endian(&header[8..12]);
        let binaries_size = little_endian(&header[12..20]);
        ensure!(magic == u64::from(MAGIC), "it does not start with a bmodel's magic number");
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

        let mut tables = vec![0; tables_size as usize];
        file.read_exact(&mut tables).context("its tables are cut short")?;
        let root = flatbuffer::read(&tables, &schema::MODEL)?.map(&mut |span| {
            let end = span.start.saturating_add(span.size);
            ensure!(span.size == 0 || end <= binaries_size, "a section lies outside the file");
            Ok(*span)
        })?;
        Ok(Self { root, binaries_start })
    }

    /// The root table, which holds every field of the file.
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
}

/// The bytes that come before `binaries_size` bytes of binary sections: the header and the tables
/// of `root`, padded to a page. The creation time is set to the epoch.
pub fn write_head(mut root: Table<Span>, binaries_size: u64) -> Result<Vec<u8>> {
    root.set("time", Value::Bytes(EPOCH.to_vec()));
    let mut tables = flatbuffer::write(&root);
    tables.extend(padding((HEADER_SIZE + tables.len()) as u64));
    ensure!(
        tables.len() as u64 <= MAX_TABLES_SIZE,
        "the bmodel's tables would exceed {MAX_TABLES_SIZE} bytes"
    );
    let mut head = [MAGIC, HEADER_SIZE as u32, tables.len() as u32].map(u32::to_le_bytes).concat();
    head.extend(binaries_size.to_le_bytes());
    head.resize(HEADER_SIZE, 0);
    head.extend(tables);
    Ok(head)
}

/// The zeros that take `size` bytes to the next page.
pub fn padding(size: u64) -> &'static [u8] {
    static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];
    &ZEROS[..(size.next_multiple_of(PAGE) - size) as usize]
}
