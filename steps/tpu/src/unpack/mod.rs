//! Pieces as nets that run on the host: with the weights that a front end gave, or with those that
//! are read back out of the finished bmodel.
//!
//! A bmodel does not say which of its tensors is which weight. The template of the piece's shape
//! does: its layout was found with probe weights, so it owes nothing to the piece's own values.

mod section;
mod slots;

use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::{Content, Store, Tree, TreePath};
use mlkiln_graph::{Finished, Graph, Input, Node, NodeRef};
use mlkiln_interpret::{Matrix, Net, Op, Stored, ValueId, WeightRef, parse};

use self::section::Section;
use self::slots::{Unpacked, element};
use crate::compiler::{Compiler, Subject};
use crate::module::Module;
use crate::pack::layout::Layout;
use crate::paths::{BMODEL, LAYOUT};
use crate::piece::Piece;
use crate::template::split::{self, MULTIPLE, Split};
use crate::template::{Shape, Verdict};
use crate::tensor::Tensor;
use crate::weight::{Order, Weight};

/// The name of a piece's module among [`Readback::files`].
const MLIR: &str = "top.mlir";
/// The most that rounding to 16 bits changes a value of one.
const BF16_ROUNDING: f32 = 1.0 / 256.0;

/// The net of the module `mlir`, with `weights` as the front end gives them.
pub fn given_net(store: &Store, mlir: &str, weights: &[Weight]) -> Result<Net> {
    let tensors = Tensor::bind(&Module::parse(mlir.as_bytes())?, weights)?;
    Net::load(parse(mlir)?, |weight| given(store, &tensors[index_of(&tensors, weight)?]))
}

fn index_of(tensors: &[Tensor], weight: &WeightRef) -> Result<usize> {
    let index = tensors.iter().position(|tensor| tensor.declared.name == weight.name);
    index.with_context(|| format!("no values are given for the weight {}", weight.name))
}

fn given(store: &Store, tensor: &Tensor) -> Result<Stored> {
    let transposed = tensor.weight.order != Order::Rows;
    let mut bytes = Vec::with_capacity(tensor.declared.count() * tensor.dtype().size());
    tensor.read(store, transposed, 1, &mut |chunk| {
        bytes.extend_from_slice(chunk);
        Ok(true)
    })?;
    let (rows, columns) = tensor.declared.matrix();
    let size = if transposed { [columns, rows] } else { [rows, columns] };
    Ok(Stored { matrix: Matrix::new(size, element(tensor.dtype())?, bytes)?, transposed })
}

/// What it takes to run a finished piece on the host.
#[derive(Clone)]
pub struct Readback {
    piece: Arc<Piece>,
    bmodel: NodeRef,
    /// The node whose output is the [`LAYOUT`].
    layout: NodeRef,
}

impl Compiler {
    /// Adds the nodes that are needed to read the weights of `subject` back.
    ///
    /// The compiler quantises a piece before it splits it over devices. So a split piece is read
    /// from the same piece for one device, whose nodes are `TARGET/one-device/PIECE:…`.
    pub fn readback(&self, graph: &Graph, subject: &Subject) -> Result<Readback> {
        let Subject { mut target, mut piece, mut bmodel, .. } = subject.clone();
        if piece.deploy.num_device > 1 {
            Arc::make_mut(&mut piece).deploy.num_device = 1;
            target += "/one-device";
            bmodel = self.add(graph, &target, Piece::clone(&piece))?;
        }
        Ok(Readback { layout: self.add_layout(graph, target, piece.clone()), piece, bmodel })
    }

    /// The template of `piece`, or else a node that looks for matrices which the compiler has split.
    fn add_layout(&self, graph: &Graph, target: String, piece: Arc<Piece>) -> NodeRef {
        let template = self.linker.add_layout(graph, &target, &piece);
        let id = format!("{target}/{}:layout", piece.name);
        let after = piece.producers().into_iter().chain([template]);
        let backend = self.backend.clone();
        graph.then(id.clone(), after, move |graph, finished| {
            let Verdict::Declined(reason) = finished.facts(template)? else { return Ok(template) };
            let shape = Shape::of(&piece.load(finished)?)?;
            let compile = backend.compile(&target, &piece.deploy, piece.io_config.is_some())?;
            split::add(graph, id.clone(), shape, compile, reason)
        })
    }
}

impl Readback {
    /// Keys `node` on the piece, and lets it ask for [`files`](Self::files).
    pub fn declare(&self, node: Node) -> Result<Node> {
        let bmodel = Input::Output(self.bmodel, TreePath::new(BMODEL)?);
        Ok(node
            .logic("mlkiln's interpreter", crate::logic::UNPACK)
            .input("MLIR", &self.piece.mlir)
            .input(format!("the bmodel of {}", self.piece.name), &bmodel)
            .needs(self.layout))
    }

    /// Adds the view `id`, whose outputs are [`files`](Self::files).
    pub fn add_view(&self, graph: &Graph, id: String) -> NodeRef {
        let others = self.piece.producers().into_iter().chain([self.layout]);
        let readback = self.clone();
        graph.view(id, self.bmodel, others, move |finished| readback.files(finished))
    }

    /// The module, the bmodel and its layout.
    pub fn files(&self, finished: &Finished) -> Result<Tree> {
        let mlir = match &self.piece.mlir {
            Input::Output(node, path) => finished.content(*node, path.as_str())?.clone(),
            Input::Source(source) => finished.store().put_source(source)?.into(),
        };
        let mut files = finished.record(self.layout)?.outputs.clone();
        files.retain(|path, _| [LAYOUT, MULTIPLE].contains(&path.as_str()));
        files.insert(TreePath::new(MLIR)?, mlir);
        files.insert(TreePath::new(BMODEL)?, finished.content(self.bmodel, BMODEL)?.clone());
        Ok(files)
    }

    /// The piece's net, from its [`files`](Self::files).
    ///
    /// Its weights are the bmodel's bytes. Only those that decide what the compiler does, such as
    /// the order of an act-order matrix's inputs, are the ones that the compiler was given.
    pub fn net(&self, store: &Store, files: &Tree) -> Result<Net> {
        let module = Module::parse(&store.read_content(file(files, MLIR)?)?)?;
        let program = parse(&module.text)?;
        let tensors = Tensor::bind(&module, &self.piece.weights)?;
        let layout: Layout = serde_json::from_slice(&store.read_content(file(files, LAYOUT)?)?)?;
        let multiple = match files.get(MULTIPLE) {
            Some(multiple) => serde_json::from_slice(&store.read_content(multiple)?)?,
            None => 1,
        };
        let split = Split::of(&module.weights, multiple);
        let unpack = || {
            let section = Section::open(store, file(files, BMODEL)?, &layout)?;
            Unpacked::read(section, &layout, &split.weights)
        };
        let name = &self.piece.name;
        let mut unpacked =
            unpack().with_context(|| format!("cannot read the weights in the bmodel of {name}"))?;
        Net::load(program, |weight| {
            let index = index_of(&tensors, weight)?;
            if !tensors[index].declared.is_probed() {
                return given(store, &tensors[index]);
            }
            let mut take = |index: usize| {
                let stored = unpacked.take(index, &split.weights[index])?;
                stored
                    .with_context(|| format!("the bmodel of {name} does not hold {}", weight.name))
            };
            let stored = take(index)?;
            let Some(rest) = split.rest_of(index) else { return Ok(stored) };
            let matrix = stored.oriented(true)?.above(take(rest)?.oriented(true)?)?;
            Ok(Stored { matrix, transposed: true })
        })
    }

    /// Gives `net` the float32 tables that it looks positions up in, where the bmodel has those same
    /// tables rounded to 16 bits. Such a table is no trained weight, and its rounding is enough to
    /// turn a near tie between two tokens.
    pub fn unround_positions(&self, store: &Store, files: &Tree, net: &mut Net) -> Result<()> {
        let module = Module::parse(&store.read_content(file(files, MLIR)?)?)?;
        let tensors = Tensor::bind(&module, &self.piece.weights)?;
        for (index, step) in net.program().steps.clone().iter().enumerate() {
            let (Op::Lookup { table }, [ValueId::POSITIONS]) = (&step.op, &step.operands[..])
            else {
                continue;
            };
            let exact = given(store, &tensors[index_of(&tensors, table)?])?.matrix;
            let rounded = net.matrix(index).map(Matrix::to_floats).unwrap_or_default();
            let is_near = |(a, b): (f32, f32)| (a - b).abs() <= BF16_ROUNDING * a.abs().max(1.0);
            if exact.to_floats().into_iter().zip(rounded).all(is_near) {
                net.replace_matrix(index, exact)?;
            }
        }
        Ok(())
    }
}

fn file<'a>(files: &'a Tree, name: &str) -> Result<&'a Content> {
    files.get(name).context("a piece's files are incomplete")
}
