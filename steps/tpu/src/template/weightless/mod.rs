//! Compiles a shape without giving the compiler its large weights as floats.
//!
//! 1. The compiler lowers a miniature, whose matrices have only a few rows. The packer must reproduce
//!    what comes of each, bit for bit.
//! 2. The real shapes go into the lowered module, and the packer makes its weights from the probes.
//! 3. The compiler assigns addresses and generates code. A piece that is little more than one table
//!    gets a stub in its place, and a vision tower gets one for each matrix. The bmodel then has no weights.
//!
//! The caller proves the result as it proves any other template. That lowering gives the same module
//! at either size, and that the lack of the weights' section changes nothing else, is held by tests for one
//! version of the compiler, and assumed of no other.

mod miniature;
mod reshape;

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Result, ensure};
use mlkiln_cache::Store;
use mlkiln_exec::{Staged, Workspace};
use mlkiln_graph::{Node, Run};

use self::miniature::{Cuts, RealArray, choose_cuts, identify, lowered_forms, miniature};
use self::reshape::reshape;
use super::placed::LeftOut;
use super::proof::{Unproven, is_complete};
use crate::compile::Compile;
use crate::compile::steps::{Lowered, Steps};
use crate::module::Module;
use crate::npz::{Array, NpzWriter, read_arrays};
use crate::pack::Packer;
use crate::paths::file;
use crate::piece::LoadedPiece;

/// With fewer elements in its matrices, a piece compiles as quickly with all of them.
pub(super) const FEWEST_ELEMENTS: usize = 1 << 22;

/// The way to compile one shape without its large weights.
pub(super) struct Weightless {
    steps: Steps,
    cuts: Cuts,
    /// Whether the piece has several layers, all in 16 bits.
    is_tower: bool,
}

impl Weightless {
    /// The way for pieces of the shape of `piece`, unless they are too small to gain from it.
    pub fn of(piece: &LoadedPiece, compile: &Compile) -> Result<Option<Self>> {
        let weights = &piece.module.weights;
        let is_tower = piece.module.has_several_layers() && !piece.deploy.quantize.has_groups();
        let cuts = choose_cuts(weights, &piece.deploy, is_tower);
        if cuts.keys().map(|&index| weights[index].count()).sum::<usize>() < FEWEST_ELEMENTS {
            return Ok(None);
        }
        Ok(Some(Self { steps: Steps::new(compile, &piece.deploy)?, cuts, is_tower }))
    }

    /// Keys `node` on the further jobs.
    pub fn declare(&self, node: Node) -> Node {
        self.steps.declare(node)
    }

    /// Whether stubs may stand in for the large weights: for the only one, or for all of a tower's.
    pub fn takes_stubs(&self) -> bool {
        self.cuts.len() == 1 || self.is_tower
    }

    /// Compiles `piece` to [`file::BMODEL`] in the workspace that is returned. `with_stubs`, its
    /// largest tensor is left out, or each large one of a tower.
    pub fn compile(
        &self,
        run: &mut Run,
        compile: &Compile,
        piece: &LoadedPiece,
        with_stubs: bool,
    ) -> Result<(Workspace, Vec<LeftOut>)> {
        let store = run.store().clone();
        let small = miniature(piece, &self.cuts).map_err(unreadable)?;
        let lowered = self.steps.lower(run, &small)?;
        let text = fs_err::read_to_string(lowered.path(file::LOWERED))?;
        let module = Module::parse(text.as_bytes()).map_err(unreadable)?;
        let mut arrays = read_arrays(&lowered.path(file::LOWERED_WEIGHTS), &module.weights)?;
        let mut real = identify(&store, [&small, piece], &self.cuts, &arrays)?;
        self.ensure_explained(piece, &arrays, &real)?;

        let shapes = arrays.iter().zip(&real);
        let shapes: HashMap<_, _> =
            shapes.filter_map(|(array, real)| Some((&*array.name, real.as_ref()?.shape))).collect();
        let text = reshape(&text, &shapes).map_err(unreadable)?;

        let size = |real: &Option<RealArray>| real.as_ref().map(|real| real.size);
        let largest = real.iter().map(size).max().flatten();
        let mut left_out = Vec::new();
        for (array, real) in arrays.iter_mut().zip(&mut real).filter(|_| with_stubs) {
            let is_left_out = |table: &mut RealArray| self.is_tower || Some(table.size) == largest;
            let Some(table) = real.take_if(is_left_out) else { continue };
            array.keep_first_row();
            left_out.push(LeftOut {
                fill: table.fill,
                size: table.size,
                stub: array.bytes.clone(),
            });
        }

        let write = |file: &mut File| write_weights(&store, piece, &arrays, &real, file);
        let lowered =
            Lowered { text, weights: Staged::Generated(Arc::new(write)), has_stubs: with_stubs };
        Ok((self.steps.finish(run, compile, piece, lowered)?, left_out))
    }

    /// Fails unless all of each cut weight was identified, and every other array has the size of
    /// some form of a weight that was not cut.
    fn ensure_explained(
        &self,
        piece: &LoadedPiece,
        arrays: &[Array],
        real: &[Option<RealArray>],
    ) -> Result<()> {
        let weights = &piece.module.weights;
        let fills: Vec<_> = real.iter().flatten().map(|real| &real.fill).collect();
        for &index in self.cuts.keys() {
            ensure!(is_complete(index, &fills), Unproven::unknown_form(&weights[index].name));
        }
        let uncut = (0..weights.len()).filter(|index| !self.cuts.contains_key(index));
        let forms = uncut.flat_map(|index| lowered_forms(piece, index));
        let counts: Vec<usize> = forms.map(|form| form.shape.iter().product()).collect();
        for (array, _) in arrays.iter().zip(real).filter(|(_, real)| real.is_none()) {
            let count = array.shape.iter().product();
            ensure!(counts.contains(&count), Unproven::unknown_form(&array.name));
        }
        Ok(())
    }
}

fn unreadable(error: anyhow::Error) -> Unproven {
    Unproven(format!("its weights cannot be given other shapes: {error:#}"))
}

/// Writes the weights of the lowered module: the `real` ones by the packer, the others as they are.
fn write_weights(
    store: &Store,
    piece: &LoadedPiece,
    arrays: &[Array],
    real: &[Option<RealArray>],
    file: &mut File,
) -> Result<()> {
    let mut packer = Packer::new(store, &piece.tensors, false);
    let mut npz = NpzWriter::new(file);
    for (array, real) in arrays.iter().zip(real) {
        let Some(RealArray { fill, shape, .. }) = real else {
            array.start_with_shape(&mut npz, &array.shape)?.write_all(&array.bytes)?;
            continue;
        };
        let elements = array.start_with_shape(&mut npz, shape)?;
        packer.fill(fill, &[], &mut |chunk| Ok(elements.write_all(chunk).map(|()| true)?))?;
    }
    npz.finish()
}
