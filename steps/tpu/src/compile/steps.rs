//! A compile in two steps, between which the caller replaces the lowered module and its weights.

use anyhow::Result;
use mlkiln_exec::{Job, Staged, Workspace};
use mlkiln_graph::{Node, Run};

use super::jobs::{self, TABLE};
use super::{Compile, with_module};
use crate::deploy::Deploy;
use crate::module::dimensions_text;
use crate::paths::file;
use crate::piece::LoadedPiece;

/// The jobs that a [`Compile`] needs besides its own to run in two steps.
pub(crate) struct Steps {
    lowering: Job<'static>,
    without_table: Job<'static>,
}

/// A module in the `tpu` dialect.
pub(crate) struct Lowered<'a> {
    pub text: String,
    /// Its `.npz`.
    pub weights: Staged<'a>,
    pub stub: Option<Stub>,
}

/// A small tensor that stands in the `.npz` for a table. The compiler aborts if it reads the table.
pub(crate) struct Stub {
    /// The table's shape, which no other weight has.
    pub table_shape: [usize; 2],
    pub shape: [usize; 2],
    /// By how many bytes the stub is shorter than the table, when both are padded.
    pub left_out: u64,
}

impl Steps {
    pub fn new(compile: &Compile, deploy: &Deploy) -> Result<Self> {
        let mut lowering = jobs::lowering(&compile.backend.tpu_mlir, deploy)?;
        lowering.output(file::LOWERED_WEIGHTS)?;
        Ok(Self { lowering, without_table: jobs::without_table(&compile.from_lowered)? })
    }

    /// Keys `node` on the jobs.
    pub fn declare(&self, node: Node) -> Node {
        node.job(&self.lowering).job(&self.without_table)
    }

    /// Lowers `piece` to [`file::LOWERED`] and [`file::LOWERED_WEIGHTS`] in the workspace that is
    /// returned.
    pub fn lower(&self, run: &mut Run, piece: &LoadedPiece) -> Result<Workspace> {
        let store = run.store().clone();
        run.execute(&with_module(&self.lowering, &store, piece)?)
    }

    /// Compiles the `lowered` form of `piece` to [`file::BMODEL`] in the workspace that is returned.
    pub fn finish(
        &self,
        run: &mut Run,
        compile: &Compile,
        piece: &LoadedPiece,
        lowered: Lowered,
    ) -> Result<Workspace> {
        let mut again = compile.from_lowered.clone();
        if let Some(Stub { table_shape, shape, left_out }) = &lowered.stub {
            let line =
                format!("{} {} {left_out}\n", dimensions_text(table_shape), dimensions_text(shape));
            again = self.without_table.clone();
            again.input(TABLE, Staged::Bytes(line.into()))?;
        }
        let mut first = again.clone();
        first
            .input(file::LOWERED, Staged::Bytes(lowered.text.into()))?
            .input(file::LOWERED_WEIGHTS, lowered.weights)?;
        compile.run_with_kernels(run, piece, &first, &again)
    }
}
