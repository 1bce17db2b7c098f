//! The Coral NPU: its compiler, its memories, and whether a program fits them.

use anyhow::{Context, Result, ensure};
use mlkiln_codegen::Interface;
use serde::Serialize;

/// The cross compiler, as Debian names it.
pub const COMPILER: &str = "riscv64-unknown-elf-gcc";
/// The flags that the chip's own build uses.
pub const FLAGS: &[&str] = &[
    "-march=rv32imf_zve32x_zicsr_zifencei_zbb",
    "-mabi=ilp32",
    "-mcmodel=medany",
    "-O3",
    "-nostdlib",
    "-Wall",
    "-Werror",
];

/// Start-up code that sets the stack, turns the floating-point and vector units on, runs `main` and
/// stops. The arena needs no zeros. As the chip's own code does, it leaves the result in `_ret`,
/// and traps unless that is 0. `0x08000073` is the chip's `mpause`.
pub const START: &str = "\
  .section .start, \"ax\"
  .global _start
_start:
  la sp, __stack_end
  li t0, 0x6600
  csrs mstatus, t0
  call main
  la t0, _ret
  sw a0, 0(t0)
  beqz a0, 1f
  ebreak
  j 2f
1:
  .word 0x08000073
2:
  j 2b

  .data
  .balign 4
  .global _ret
_ret:
  .word 0
";

/// One variant of the chip. Code and constants start at address 0.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Memories {
    pub name: &'static str,
    /// The bytes for code and constants.
    pub code: usize,
    /// The bytes for data and the stack.
    pub data: usize,
    pub data_address: usize,
    /// The stack that the chip's own start-up code reserves.
    pub default_stack: usize,
}

const DEFAULT: Memories = Memories {
    name: "default",
    code: 8 << 10,
    data: 32 << 10,
    data_address: 0x1_0000,
    default_stack: 128,
};
const LARGE: Memories = Memories {
    name: "large",
    code: 1 << 20,
    data: 1 << 20,
    data_address: 0x10_0000,
    default_stack: 4 << 10,
};

/// `NAME.memory.json`.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    memories: Memories,
    /// Code and constants.
    code: usize,
    /// Inputs, outputs and the arena.
    data: usize,
    /// An upper bound of the bytes on the stack.
    stack: usize,
}

impl Memories {
    /// The variant that the key `memory` names.
    pub fn named(name: Option<&str>) -> Self {
        if name == Some(LARGE.name) { LARGE } else { DEFAULT }
    }

    /// The linker script. It sets no sizes: [`measure`](Self::measure) gives a better message.
    pub fn linker_script(self) -> String {
        let start = self.data_address;
        let end = self.data_address + self.data;
        format!(
            "ENTRY(_start)
SECTIONS {{
  .text 0 : {{ *(.start) *(.text .text.*) *(.rodata .rodata.* .srodata .srodata.*) }}
  .data {start:#x} : {{ *(.data .data.* .sdata .sdata.*) }}
  .bss : {{ *(.bss .bss.* .sbss .sbss.* COMMON) }}
  __stack_end = {end:#x};
}}
"
        )
    }

    /// Refuses what cannot fit whatever the compiler does.
    pub fn admit(self, interface: &Interface) -> Result<()> {
        let tensors: usize = interface.tensors().map(|(_, ty)| interface.bytes_of(ty)).sum();
        let arena = interface.arena_bytes & !1;
        let constants = interface.constant_bytes;
        self.fit(
            (constants, format!("the constants alone take {constants}")),
            (tensors + arena, format!("inputs and outputs take {tensors} and the arena {arena}")),
        )
    }

    /// Measures a linked program. `frames` is the output of the compiler's `-fstack-usage`.
    pub fn measure(self, elf: &[u8], frames: &str) -> Result<Report> {
        let (code, data) = section_sizes(elf).context("the linker wrote no 32-bit ELF file")?;
        let frames = frames.lines().filter_map(|line| {
            let mut fields = line.split('\t');
            Some((fields.next()?.contains(":kernel_"), fields.next()?.parse::<usize>().ok()?))
        });
        // No kernel calls another, and nothing is recursive.
        let (kernels, others): (Vec<_>, Vec<_>) = frames.partition(|(is_kernel, _)| *is_kernel);
        let stack = kernels.iter().map(|frame| frame.1).max().unwrap_or(0)
            + others.iter().map(|frame| frame.1).sum::<usize>();
        self.fit(
            (code, format!("code and constants take {code}")),
            (data + stack, format!("data takes {data} and the stack {stack}")),
        )?;
        Ok(Report { version: 1, memories: self, code, data, stack })
    }

    /// Fails unless the code and the data fit. Each is its bytes, and the words that say so.
    fn fit(self, code: (usize, String), data: (usize, String)) -> Result<()> {
        let over = [(code, self.code, "code"), (data, self.data, "data")].map(
            |((used, what), size, name)| {
                (used > size).then(|| format!("{what} bytes, but the {name} memory has {size}"))
            },
        );
        let over: Vec<_> = over.into_iter().flatten().collect();
        let advice = match self.name == LARGE.name {
            true => "make the model smaller",
            false => {
                "make the model smaller, or set `memory = \"large\"` for the variant with 1 MB of each"
            }
        };
        ensure!(
            over.is_empty(),
            "the model does not fit the Coral NPU: {}\n{advice}",
            over.join("; ")
        );
        Ok(())
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { memories: chip, code, data, stack, .. } = self;
        write!(
            f,
            "code {code} of {} bytes; data {data} and stack {stack} of {}",
            chip.code, chip.data
        )?;
        if *stack > chip.default_stack {
            write!(
                f,
                "; other start-up code must reserve more than its usual {} for the stack",
                chip.default_stack
            )?;
        }
        Ok(())
    }
}

/// The bytes of the loaded sections that are read-only, and of those that are written.
fn section_sizes(elf: &[u8]) -> Option<(usize, usize)> {
    const WRITTEN: usize = 1;
    const LOADED: usize = 2;
    let field = |at: usize, width: usize| {
        Some(
            elf.get(at..at + width)?
                .iter()
                .rev()
                .fold(0, |value, &byte| value << 8 | usize::from(byte)),
        )
    };
    elf.strip_prefix(b"\x7fELF\x01\x01")?;
    let table = field(32, 4)?;
    let entry_size = field(46, 2)?;
    let mut sizes = [0, 0];
    for section in (0..field(48, 2)?).map(|number| table + number * entry_size) {
        let flags = field(section + 8, 4)?;
        if flags & LOADED != 0 {
            sizes[flags & WRITTEN] += field(section + 20, 4)?;
        }
    }
    Some(sizes.into())
}
