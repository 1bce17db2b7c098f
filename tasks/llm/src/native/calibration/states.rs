//! The hidden states between two layers, in the float model and in the quantised one.

use std::io::Write;

use anyhow::Result;
use mlkiln_calibrate::states::{BYTES_PER_VALUE, decode, encode};
use mlkiln_graph::{Finished, NodeRef, Run};
use mlkiln_interpret::Rows;
use rayon::prelude::*;

/// The output of a `:calibrate` node that the next one reads.
pub const STATES: &str = "states.bin";

/// How many windows are run together. More would not be faster, and would hold more memory.
pub const WINDOWS_IN_A_BATCH: usize = 4;

/// Something for the float model, and the same for the quantised one.
pub struct Pair<T> {
    pub float: T,
    pub quantized: T,
}

/// The bytes that the states take for so many values.
pub fn size(values: u64) -> u64 {
    values * BYTES_PER_VALUE as u64
}

/// Makes the states of `batches` the output [`STATES`].
pub fn write(run: &mut Run, batches: impl Iterator<Item = Result<Pair<Rows>>>) -> Result<()> {
    let mut blob = run.store().writer()?;
    for batch in batches {
        let Pair { float, quantized } = batch?;
        blob.write_all(&encode(&float.values, &quantized.values))?;
    }
    run.output(STATES, blob.finish()?)
}

/// The states that `node` wrote, in batches of whole windows. Each token has `width` values.
pub fn read(
    finished: &Finished,
    node: NodeRef,
    width: usize,
    window: usize,
) -> Result<Vec<Pair<Rows>>> {
    let bytes = finished.read(node, STATES)?;
    let batches = bytes.par_chunks(WINDOWS_IN_A_BATCH * window * width * BYTES_PER_VALUE);
    let batch = |bytes| {
        let [float, quantized] = decode(bytes).map(|values| Rows { width, values });
        Pair { float, quantized }
    };
    Ok(batches.map(batch).collect())
}
