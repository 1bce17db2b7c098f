//! A compile in two steps, between which the caller replaces the lowered module and its weights.

use anyhow::Result;
use mlkiln_exec::{Job, Staged, Workspace};
use mlkiln_graph::{Node, Run};

use super::{Compile, jobs, with_module};
use crate::deploy::Deploy;
use crate::paths::file;
use crate::piece::LoadedPiece;

/// The jobs that a [`Compile`] needs besides its own to run in two steps.
pub(crate) struct Steps {
    lowering: Job<'static>,
    without_weights: Job<'static>,
}

/// A module in the `tpu` dialect.
pub(crate) struct Lowered<'a> {
    pub text: String,
    /// Its `.npz`.
    pub weights: Staged<'a>,
    /// Whether that holds only a few bytes of some weights. The compiler aborts if it reads one of them.
    pub has_stubs: bool,
}

impl Steps {
    pub fn new(compile: &Compile, deploy: &Deploy) -> Result<Self> {
        let mut lowering = jobs::lowering(&compile.backend.tpu_mlir, deploy)?;
        lowering.output(file::LOWERED_WEIGHTS)?;
        Ok(Self { lowering, without_weights: jobs::without_weights(&compile.from_lowered)? })
    }

    /// Keys `node` on the jobs.
    pub fn declare(&self, node: Node) -> Node {
        node.job(&self.lowering).job(&self.without_weights)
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
        let again = if lowered.has_stubs { &self.without_weights } else { &compile.from_lowered };
        let mut first = again.clone();
        first
            .input(file::LOWERED, Staged::Bytes(lowered.text.into()))?
            .input(file::LOWERED_WEIGHTS, lowered.weights)?;
        compile.run_with_kernels(run, piece, &first, again)
    }
}
