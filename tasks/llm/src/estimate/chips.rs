//! What an estimate knows of each chip.

use mlkiln_tpu::Chip;

const KIB: f64 = 1024.0;

/// One chip's sizes and rates.
#[derive(Debug)]
pub struct Hardware {
    chip: Chip,
    /// The lanes of one core.
    pub lanes: f64,
    /// The local memory of one lane, in bytes.
    pub lane_memory: f64,
    /// The memory that the cores share on the chip, where the compiler puts intermediate values.
    pub shared_memory: f64,
    /// The size of the kernel module that tpu_mlir 1.30.2 puts into each bmodel.
    pub kernel_module: f64,
    /// The bytes of the arrays that hold a group's scale and its zero point.
    pub group_arrays: &'static [f64],
    /// None for a chip on which Sophgo has published no speed.
    pub rates: Option<Rates>,
}

/// What a chip sustains, by Sophgo's published timings.
#[derive(Debug)]
pub struct Rates {
    /// The bytes a second that one core reads from the device's memory.
    pub core_reads: f64,
    /// The bytes a second that all cores read together.
    pub chip_reads: f64,
    /// The 16-bit operations a second of one core, in a matrix product.
    pub core_operations: f64,
}

const BM1684X: Hardware = Hardware {
    chip: Chip::Bm1684x,
    lanes: 64.0,
    lane_memory: 256.0 * KIB,
    shared_memory: 0.0,
    kernel_module: 5_598_792.0,
    group_arrays: &[2.0, 1.0],
    // Its peaks are 64 GB/s and 16 TFLOP/s.
    rates: Some(Rates { core_reads: 51e9, chip_reads: 51e9, core_operations: 9.6e12 }),
};

const BM1688: Hardware = Hardware {
    chip: Chip::Bm1688,
    lanes: 32.0,
    lane_memory: 128.0 * KIB,
    kernel_module: 5_108_960.0,
    // Its peaks are 32 GB/s, and 1.8 TFLOP/s a core.
    rates: Some(Rates { core_reads: 20e9, chip_reads: 26e9, core_operations: 1.26e12 }),
    ..BM1684X
};

const CHIPS: &[Hardware] = &[
    BM1684X,
    BM1688,
    // One core of bm1688.
    Hardware { chip: Chip::Cv186x, ..BM1688 },
    Hardware {
        chip: Chip::Bm1684x2,
        lanes: 16.0,
        kernel_module: 5_536_064.0,
        group_arrays: &[4.0],
        rates: None,
        ..BM1684X
    },
    Hardware {
        chip: Chip::Bm1690,
        shared_memory: 128.0 * KIB * KIB,
        kernel_module: 5_417_712.0,
        rates: None,
        ..BM1684X
    },
];

impl Hardware {
    /// The row of a chip that `[llm]` takes.
    pub fn of(chip: Chip) -> &'static Self {
        CHIPS.iter().find(|row| row.chip == chip).expect("each chip of `[llm]` has a row")
    }

    /// The local memory of one core, in bytes.
    pub fn local_memory(&self) -> f64 {
        self.lanes * self.lane_memory
    }
}
