//! How fast a model runs: the bytes that the chip reads, and the arithmetic that it does.
//!
//! Both figures are for the full lengths, which is what a static net always computes.

use super::chips::Rates;
use super::model::{Matrix, Model};
use super::units::HALF;

/// The seconds that the host takes to start a net.
const LAUNCH_SECONDS: f64 = 50e-6;
/// Attention over a prompt runs at this share of a matrix product's rate.
const ATTENTION_SHARE: f64 = 0.5;
/// Attention for one token leaves most of a core idle, and runs at this share of that rate.
const DECODE_ATTENTION_SHARE: f64 = 0.013;
/// A query's value meets a key's and a value's, each in a multiplication and an addition.
const ATTENTION_OPERATIONS: f64 = 4.0;

/// A model's speed on its device.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// With a full KV cache.
    pub tokens_per_second: f64,
    /// For a prompt of `max_input_length` tokens.
    pub first_token_seconds: f64,
}

impl Speed {
    /// None for a chip on which Sophgo has published no speed.
    ///
    /// Further devices add none: a pipeline's take turns, and with `tp` each does all the work.
    pub fn of(model: &Model) -> Option<Self> {
        let Rates { core_reads, chip_reads, core_operations } = *model.hardware.rates.as_ref()?;
        let reads = chip_reads.min(model.cores() * core_reads);
        let operations = model.cores() * core_operations;
        let prompt = model.options.max_input_length as f64;
        let attention = |queries: f64, keys: f64| {
            ATTENTION_OPERATIONS * queries * keys * model.query_width() / operations
        };
        let head = model.matrix_bytes(&model.head_matrix()) / reads + LAUNCH_SECONDS;
        let (mut decode, mut prefill) = (head, head);
        for &bits in &model.layers {
            decode += LAUNCH_SECONDS
                + (model.matrices_bytes(bits) + model.kv_cache()) / reads
                + attention(1.0, model.options.seq_length as f64) / DECODE_ATTENTION_SHARE;
            prefill += LAUNCH_SECONDS + attention(prompt, prompt) / ATTENTION_SHARE;
            for matrix in model.matrices(bits) {
                let computing = 2.0 * prompt * matrix.elements() / operations;
                prefill += computing.max(bytes_read(model, &matrix, prompt) / reads);
            }
        }
        Some(Self { tokens_per_second: 1.0 / decode, first_token_seconds: prefill })
    }
}

/// What a product with `tokens` rows reads. Each lane holds as many of the matrix's rows as fill half
/// its memory, and all tokens are read again for each such load.
fn bytes_read(model: &Model, matrix: &Matrix, tokens: f64) -> f64 {
    let row = matrix.inputs * HALF;
    let rows_per_lane = (model.hardware.lane_memory / 2.0 / row).floor().max(1.0);
    let loads = (matrix.outputs / (rows_per_lane * model.hardware.lanes)).ceil();
    model.matrix_bytes(matrix) + loads * tokens * row
}
