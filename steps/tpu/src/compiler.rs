//! The entry point for front ends: adds the nodes that make a piece's bmodel.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_exec::Tool;
use mlkiln_graph::{Graph, Node, NodeRef};
use parking_lot::Mutex;

use crate::compile::{Backend, estimate};
use crate::link::Linker;
use crate::logic::COMPILE;
use crate::paths::LOWERED;
use crate::piece::Piece;

/// The compiler of one toolchain, which adds its work to one graph.
pub struct Compiler {
    pub(crate) backend: Arc<Backend>,
    pub(crate) linker: Arc<Linker>,
    /// Every piece so far, for checks.
    pub(crate) added: Mutex<Vec<Subject>>,
}

/// A piece that has been added to a graph, and that can be checked.
#[derive(Clone)]
pub struct Subject {
    pub(crate) target: String,
    pub(crate) piece: Arc<Piece>,
    pub(crate) bmodel: NodeRef,
    pub(crate) linked_from: Option<[NodeRef; 2]>,
}

impl Compiler {
    /// The compiler in `tpu_mlir`, of this `version`. Fails if this machine lacks a program that it
    /// needs. Nothing is installed until a node runs.
    pub fn new(tpu_mlir: Tool, version: &str, cmake: Tool) -> Result<Self> {
        let backend = Arc::new(Backend::new(tpu_mlir, cmake)?);
        let linker = Arc::new(Linker::new(backend.clone(), version));
        Ok(Self { backend, linker, added: Mutex::default() })
    }

    /// The compiler of a project's toolchain. All its targets share one.
    pub fn of(planner: &mlkiln_plan::Planner) -> Result<Arc<Self>> {
        planner.shared("", || {
            let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
            let cmake = mlkiln_toolchain::cmake(planner)?;
            Self::new(toolchain.tool.clone(), &toolchain.version, cmake.tool.clone())
        })
    }

    /// The tpu_mlir toolchain.
    pub fn tool(&self) -> &Tool {
        &self.backend.tpu_mlir
    }

    /// Adds `TARGET/PIECE:bmodel`, whose output is [`BMODEL`](crate::BMODEL).
    pub fn add(&self, graph: &Graph, target: &str, mut piece: Piece) -> Result<NodeRef> {
        piece.deploy = piece.deploy.without_ignored_settings();
        let piece = Arc::new(piece);
        let compile = self.backend.compile(target, &piece.deploy, piece.io_config.is_some())?;
        let node = Node::new(format!("{target}/{}:bmodel", piece.name), "tpu piece", COMPILE);
        let mut node = piece.declare(compile.declare(node))?.estimate(estimate(piece.elements()));
        let link = piece.link.then(|| self.linker.add(graph, target, &piece));
        if let Some(link) = link {
            node = link.declare(node, &piece);
        }
        let bmodel = graph.add(node, {
            let piece = piece.clone();
            move |run| {
                let piece = piece.load(run)?;
                match link {
                    Some(link) if link.try_linking(run, &piece)? => Ok(()),
                    _ => compile.run_and_keep(run, &piece),
                }
            }
        });
        let linked_from = link.map(|link| [link.template, link.weights]);
        let subject = Subject { target: target.to_owned(), piece, bmodel, linked_from };
        self.added.lock().push(subject);
        Ok(bmodel)
    }

    /// Adds `TARGET/PIECE:lowered`, whose output [`LOWERED`] is the module in the `tpu` dialect.
    pub fn lower(&self, graph: &Graph, target: &str, mut piece: Piece) -> Result<NodeRef> {
        piece.deploy = piece.deploy.without_ignored_settings();
        let lowering = self.backend.lowering(&piece.deploy)?;
        let node = Node::new(format!("{target}/{}:lowered", piece.name), "tpu lowering", COMPILE);
        let node = piece.declare(lowering.declare(node))?.estimate(estimate(piece.elements()));
        Ok(graph.add(node, move |run| {
            let workspace = lowering.run(run, &piece.load(run)?)?;
            run.keep(&workspace, LOWERED)
        }))
    }
}
