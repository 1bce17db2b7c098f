//! Clears the bytes that the compiler leaves uninitialised in the program of a dynamic net.
//!
//! That program, the section `binary_ir`, is a list of groups of operations, which the runtime hands
//! to the chip unread. The compiler fills two C structs on its stack and copies them in whole, with
//! the old addresses that lie in their gaps:
//!
//! | Struct | Declared in | Bytes that are never set |
//! |---|---|---|
//! | `fw_timestep_base_info_t`, which starts a group | `DynCompileCommon.hpp` | Its padding |
//! | `transpose_spec_t`, which ends a transpose | `Param.h` | Its padding, and the axes beyond the tensor's rank |
//!
//! They are found by following every length from the start of a sub-net to its end, never by
//! searching. A sub-net that cannot be followed exactly is left as it is.

use std::ops::Range;

use crate::table::{Span, Table, little_endian};

/// The `version` of bmodels whose layout is known. Another compiler may have a field in the padding.
const KNOWN_VERSION: &str = "2.2+v1.30.2-20260831";
/// The size of the struct at the start of a group, and its padding.
const HEADER_SIZE: usize = 16;
const HEADER_PADDING: Range<usize> = 9..12;
/// The magic number of a transfer, and of an operation in local memory.
const LOCAL_MAGIC: usize = 0x0f00_ffff;
/// The magic number of an operation in global memory.
const GLOBAL_MAGIC: usize = 0x1f00_ffff;
/// The size of the mask of cores and the flags that an operation in global memory has before its
/// parameters.
const GLOBAL_PREFIX_SIZE: usize = 16;
/// The type of a transpose, `FW_BMNET_TRANSPOSE`.
const TRANSPOSE: usize = 49;
/// Where an operation's parameters hold the rank of its first input.
const RANK_OFFSET: usize = 13;
/// The size of the struct at the end of a transpose, its order of eight axes, and its padding.
const TRANSPOSE_SIZE: usize = 48;
const TRANSPOSE_ORDER: Range<usize> = 8..40;
const TRANSPOSE_PADDING: Range<usize> = 44..48;
/// The size of a number, such as a count or a tensor's id.
const WORD: usize = 4;

/// The `binary_ir` of one stage.
pub struct DynamicProgram<'a> {
    /// Where the program lies in the file.
    pub span: Span,
    sub_nets: &'a [Table<Span>],
}

impl<'a> DynamicProgram<'a> {
    /// The programs of the bmodel with this root table; none if its compiler is not the known one.
    pub fn all(root: &'a Table<Span>) -> Vec<Self> {
        if root.text("version") != KNOWN_VERSION {
            return Vec::new();
        }
        let stages = root.tables("net").iter().flat_map(|net| net.tables("parameter"));
        let program = |stage: &'a Table<Span>| {
            Some(Self { span: *stage.binary("binary_ir")?, sub_nets: stage.tables("sub_net") })
        };
        stages.filter_map(program).filter(|program| program.span.size > 0).collect()
    }

    /// Sets the uninitialised bytes to zero in `section`, which holds the bytes at [`span`](Self::span).
    pub fn clear_uninitialised(&self, section: &mut [u8]) {
        for sub_net in self.sub_nets {
            let start = sub_net.number("ir_offset") as usize;
            let end = start + sub_net.number("ir_len") as usize;
            let ports =
                sub_net.tables("input_tensor").len() + sub_net.tables("output_tensor").len();
            let Some(bytes) = section.get_mut(start..end) else { continue };
            for range in uninitialised(bytes, ports).unwrap_or_default() {
                bytes[range].fill(0);
            }
        }
    }
}

/// The uninitialised bytes in the program of a sub-net that has so many inputs and outputs.
fn uninitialised(bytes: &[u8], ports: usize) -> Option<Vec<Range<usize>>> {
    let mut reader = Reader { bytes, position: 0, uninitialised: Vec::new() };
    reader.take(ports * WORD)?;
    for _ in 0..reader.word()? {
        reader.group()?;
    }
    (reader.position == bytes.len()).then_some(reader.uninitialised)
}

/// Walks through a sub-net's program. Its methods give `None` if the program is malformed.
struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    /// What has been found so far.
    uninitialised: Vec<Range<usize>>,
}

impl<'a> Reader<'a> {
    fn take(&mut self, size: usize) -> Option<&'a [u8]> {
        let taken = self.bytes.get(self.position..self.position + size)?;
        self.position += size;
        Some(taken)
    }

    fn word(&mut self) -> Option<usize> {
        Some(little_endian(self.take(WORD)?) as usize)
    }

    /// Notes `range` of the struct of `size` bytes that ends at the current position.
    fn note(&mut self, size: usize, range: Range<usize>) {
        let start = self.position - size;
        self.uninitialised.push(start + range.start..start + range.end);
    }

    /// Reads one operation in global memory, or the time steps of several in local memory.
    fn group(&mut self) -> Option<()> {
        let header = self.take(HEADER_SIZE)?;
        self.note(HEADER_SIZE, HEADER_PADDING);
        let time_steps = little_endian(&header[2..4]);
        let inputs = usize::from(header[5]);
        let outputs = usize::from(header[6]);
        let is_split_by_height = header[7] & 1 != 0;
        let is_pipelined = header[8] > 1;
        if time_steps <= 1 {
            self.take((inputs + outputs) * WORD)?;
            return self.global_operation();
        }
        let words_per_input = if is_split_by_height { 4 } else { 1 };
        self.take((inputs * words_per_input + outputs) * WORD)?;
        for _ in 0..time_steps {
            let operations = self.word()?;
            (0..operations).try_for_each(|_| self.local_record(true))?;
            let transfers = self.word()?;
            (0..transfers).try_for_each(|_| self.local_record(is_pipelined))?;
        }
        Some(())
    }

    fn global_operation(&mut self) -> Option<()> {
        let kind = self.word()?;
        let size = self.size_after(GLOBAL_MAGIC)?;
        self.take(GLOBAL_PREFIX_SIZE)?;
        let parameters = self.take(size)?;
        if kind == TRANSPOSE {
            let rank = usize::from(*parameters.get(RANK_OFFSET)?);
            let order = &parameters.last_chunk::<TRANSPOSE_SIZE>()?[TRANSPOSE_ORDER];
            let used = order.get(..rank * WORD)?;
            let mut axes: Vec<_> = used.chunks(WORD).map(little_endian).collect();
            axes.sort_unstable();
            if !axes.into_iter().eq(0..rank as u64) {
                return None;
            }
            self.note(TRANSPOSE_SIZE, TRANSPOSE_ORDER.start + used.len()..TRANSPOSE_ORDER.end);
            self.note(TRANSPOSE_SIZE, TRANSPOSE_PADDING);
        }
        Some(())
    }

    /// Reads an operation in local memory or a transfer. Its type follows its pipeline stage, if any.
    fn local_record(&mut self, has_stage: bool) -> Option<()> {
        self.take(if has_stage { 2 * WORD } else { WORD })?;
        let size = self.size_after(LOCAL_MAGIC)?;
        self.take(size).map(drop)
    }

    /// Reads `magic`, and the size of the parameters that it announces.
    fn size_after(&mut self, magic: usize) -> Option<usize> {
        if self.word()? == magic { self.word() } else { None }
    }
}
