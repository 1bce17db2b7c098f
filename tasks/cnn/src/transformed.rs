//! The files that pass from one script to the next.

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::Job;
use mlkiln_graph::{Finished, Input, Node, NodeRef};

/// The model in the `top` dialect.
pub const TOP: &str = "top.mlir";
/// The weights that [`TOP`] refers to.
pub const WEIGHTS: &str = "top_weights.npz";
/// The test input after preprocessing.
pub const TEST_INPUTS: &str = "inputs.npz";
/// The value of each tensor of the float model on the test input.
pub const REFERENCE: &str = "reference.npz";
/// The range of each tensor, as a calibration finds it.
pub const CALIBRATION_TABLE: &str = "calibration_table.txt";
/// The layers that have another format than the rest of the model.
pub const QUANTIZE_TABLE: &str = "quantize_table.txt";

/// A file on which each stage is compared with the one before.
#[derive(Clone)]
pub struct TestInput {
    pub input: Input,
    /// The input's name in a job, whose extension tells the scripts how to read it.
    pub name: String,
}

/// A transform's node. Its outputs are [`TOP`] and [`WEIGHTS`], and with a test input also
/// [`TEST_INPUTS`] and [`REFERENCE`].
#[derive(Clone, Copy)]
pub struct Transformed(pub NodeRef);

impl Transformed {
    /// The output `path`, as the input of a later node.
    pub fn output(self, path: &str) -> Result<Input> {
        Ok(Input::Output(self.0, TreePath::new(path)?))
    }

    /// Keys `node` on the model and its weights.
    pub fn declare(self, node: Node) -> Result<Node> {
        Ok(node.input(TOP, &self.output(TOP)?).input(WEIGHTS, &self.output(WEIGHTS)?))
    }

    /// Puts the model and its weights into `job`.
    pub fn stage(self, done: &Finished, job: &mut Job<'_>) -> Result<()> {
        for path in [TOP, WEIGHTS] {
            job.input(path, done.stage(&self.output(path)?)?)?;
        }
        Ok(())
    }
}
