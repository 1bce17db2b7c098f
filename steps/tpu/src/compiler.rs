//! The nodes: a piece's bmodel, compiled or linked, and the combined bmodel.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use mlkiln_cache::{Digest, TreePath};
use mlkiln_exec::Tool;
use mlkiln_graph::{Estimate, Finished, Graph, Input, Node, NodeRef, Run};

use crate::bmodel;
use crate::compile::{Unit, estimate};
use crate::deploy::{Deploy, file};
use crate::kernels::Kernels;
use crate::link::{self, Linker};
use crate::module::Module;
use crate::tensor::Tensor;
use crate::verify::Subject;
use crate::weight::{Data, Weight};

/// The output of a piece's node and of a combining node.
pub const BMODEL: &str = "model.bmodel";
/// A second output of a piece with [`Deploy::save_io_alone_config`].
pub const IO_CONFIG: &str = file::IO_CONFIG;
/// The output of [`Compiler::lower`]'s node.
pub const LOWERED: &str = file::LOWERED;

/// How much larger than the pieces that count a combined bmodel may be, as in `llm_convert.py`.
const SIZE_ALLOWANCE: f64 = 1.2;

/// One module to make a bmodel of.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The `PIECE` in its nodes' ids. The net is named after the module instead.
    pub name: String,
    /// The module, in the `top` dialect. Its `module.weight_file` may name any file.
    pub mlir: Input,
    /// The values of each `top.Weight`. Others may be among them, but they enter the key too.
    pub weights: Vec<Weight>,
    /// How to compile it.
    pub deploy: Deploy,
    /// For a decode stage: the node of the piece whose [`IO_CONFIG`] it must follow.
    pub io_config: Option<NodeRef>,
    /// Whether the weights may be linked into a template instead of being compiled.
    pub link: bool,
}

/// One of the bmodels to combine.
#[derive(Clone, Debug)]
pub struct Part {
    /// What explanations call it.
    pub name: String,
    /// A node with the output [`BMODEL`], stored by this crate.
    pub node: NodeRef,
    /// False if another part holds the same weights, so that it should add next to nothing.
    pub counts: bool,
}

/// The compiler of one toolchain, which adds its work to one graph.
pub struct Compiler {
    pub(crate) tpu_mlir: Tool,
    pub(crate) kernels: Kernels,
    /// Whether this is not the version that the linker's tests run against.
    pub(crate) untested: bool,
    /// Nodes that several pieces of a target need.
    shared: Mutex<HashMap<(String, Digest), NodeRef>>,
    /// Every piece so far, for checks.
    pub(crate) added: Mutex<Vec<Subject>>,
}

impl Compiler {
    /// The compiler in `tpu_mlir`, of this `version`. Fails if this machine lacks a program that it
    /// needs. Nothing is installed until a node runs.
    pub fn new(tpu_mlir: Tool, version: &str, cmake: Tool) -> Result<Self> {
        let kernels = Kernels::new(tpu_mlir.clone(), cmake)?;
        Ok(Self {
            tpu_mlir,
            kernels,
            untested: version != link::TESTED_VERSION,
            shared: Mutex::default(),
            added: Mutex::default(),
        })
    }

    /// The compiler of a project's toolchain. All its targets share one.
    pub fn of(planner: &mlkiln_plan::Planner) -> Result<Arc<Self>> {
        planner.shared("", || {
            let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
            let cmake = mlkiln_toolchain::cmake(planner)?;
            Self::new(toolchain.tool.clone(), &toolchain.version, cmake.tool.clone())
        })
    }

    /// The toolchain.
    pub fn tool(&self) -> &Tool {
        &self.tpu_mlir
    }

    /// Adds `TARGET/PIECE:bmodel`, whose output is [`BMODEL`].
    pub fn add(self: &Arc<Self>, graph: &Graph, target: &str, mut piece: Piece) -> Result<NodeRef> {
        piece.deploy = piece.deploy.essential();
        let mut node = self.node(format!("{target}/{}:bmodel", piece.name), "tpu piece", &piece)?;
        let piece = Arc::new(piece);
        let linker = piece.link.then(|| Linker::add(self, graph, target, &piece));
        if let Some(linker) = &linker {
            let Estimate { memory, .. } = estimate(piece.elements());
            node = linker.declare(node).estimate(Estimate { seconds: 0.001, memory, disk: 0 });
        }
        let (compiler, listed) = (self.clone(), piece.clone());
        let linked_from = linker.as_ref().map(Linker::nodes);
        let bmodel = graph.add(node, move |run| {
            let unit = piece.unit(run)?;
            match &linker {
                Some(linker) if linker.link(run, &unit)? => Ok(()),
                _ => compiler.compile(run, &unit),
            }
        });
        let subject = Subject { target: target.to_owned(), piece: listed, bmodel, linked_from };
        self.added.lock().expect("no panic holds the lock").push(subject);
        Ok(bmodel)
    }

    /// Adds `TARGET/PIECE:lowered`, whose output [`LOWERED`] is the module in the `tpu` dialect.
    pub fn lower(
        self: &Arc<Self>,
        graph: &Graph,
        target: &str,
        mut piece: Piece,
    ) -> Result<NodeRef> {
        piece.deploy = piece.deploy.essential();
        let node = self.node(format!("{target}/{}:lowered", piece.name), "tpu lowering", &piece)?;
        let compiler = self.clone();
        Ok(graph.add(node, move |run| {
            let workspace = compiler.run_lowering(run, &piece.unit(run)?)?;
            run.keep(&workspace, LOWERED)
        }))
    }

    fn compile(&self, run: &mut Run, unit: &Unit) -> Result<()> {
        run.set_method("compiled");
        let workspace = self.run(run, unit)?;
        if unit.deploy.save_io_alone_config {
            run.keep(&workspace, IO_CONFIG)?;
        }
        let content = bmodel::import(run.store(), &workspace.path(file::BMODEL))?;
        run.output(BMODEL, content)
    }

    pub(crate) fn node(&self, id: String, kind: &'static str, piece: &Piece) -> Result<Node> {
        let mut node = self
            .with_options(Node::new(id, kind, crate::logic::ALL), &piece.deploy)?
            .input("MLIR", &piece.mlir);
        if let Some(producer) = piece.io_config {
            node = node.input(
                "addresses of inputs and outputs",
                &Input::Output(producer, TreePath::new(IO_CONFIG)?),
            );
        }
        let mut weights: Vec<_> = piece.weights.iter().collect();
        weights.sort_by_key(|weight| weight.name());
        for weight in weights {
            node = node.digest(format!("tensor {}", weight.name()), weight.digest());
        }
        Ok(node.estimate(estimate(piece.elements())))
    }

    /// Keys `node` on the toolchain and on each option that differs from the usual.
    pub(crate) fn with_options(&self, node: Node, deploy: &Deploy) -> Result<Node> {
        let serde_json::Value::Object(options) = serde_json::to_value(deploy)? else {
            unreachable!("it is a struct")
        };
        let set = options.into_iter().filter(|(_, value)| *value != false);
        let node = set.fold(node, |node, (name, value)| match value.as_str() {
            Some(text) => node.setting(name, text),
            None => node.setting(name, value),
        });
        Ok(node.tool(&self.tpu_mlir))
    }

    /// The node of `target` that `identity` stands for; `add` runs for the first piece that asks.
    pub(crate) fn shared(
        &self,
        target: &str,
        identity: Digest,
        add: impl FnOnce() -> NodeRef,
    ) -> NodeRef {
        *self
            .shared
            .lock()
            .expect("no panic holds the lock")
            .entry((target.to_owned(), identity))
            .or_insert_with(add)
    }
}

impl Piece {
    /// The nodes whose outputs [`unit`](Self::unit) reads.
    pub(crate) fn producers(&self) -> Vec<NodeRef> {
        let mlir = if let Input::Output(node, _) = self.mlir { Some(node) } else { None };
        mlir.into_iter().chain(self.io_config).collect()
    }

    pub(crate) fn unit(&self, finished: &Finished) -> Result<Unit> {
        let module = Module::parse(&finished.read_input(&self.mlir)?)?;
        let io_config = self.io_config.map(|node| finished.read(node, IO_CONFIG)).transpose()?;
        let io_config = io_config.map(String::from_utf8).transpose()?;
        Ok(Unit {
            tensors: Tensor::bind(&module, &self.weights)?,
            module,
            deploy: self.deploy.clone(),
            io_config,
        })
    }

    /// How many elements its weights have, as far as that is known without the MLIR.
    pub(crate) fn elements(&self) -> u64 {
        let size = |weight: &Weight| match &weight.data {
            Data::Source(source) => source.size(),
            Data::Stored(blob) => blob.size,
            Data::Computed(..) | Data::Probe(_) => 0,
        };
        self.weights.iter().map(|weight| size(weight) / weight.dtype.size() as u64).sum()
    }
}

/// Adds the node `id`, whose output [`BMODEL`] has the nets of all `parts`, those that count first.
///
/// It reads only their tables, so it takes milliseconds for a model of any size. Like
/// `llm_convert.py` it fails if the parts that should share weights turn out not to.
pub fn combine(graph: &Graph, id: impl Into<String>, parts: Vec<Part>) -> Result<NodeRef> {
    combine_checked(graph, id, parts, Digest::of(""), |_| Ok(()))
}

/// Like [`combine`], but the node also fails if `check` refuses the nets. `identity` stands for
/// `check` in the key.
pub fn combine_checked(
    graph: &Graph,
    id: impl Into<String>,
    mut parts: Vec<Part>,
    identity: Digest,
    check: impl Fn(&[bmodel::Net]) -> Result<()> + Send + Sync + 'static,
) -> Result<NodeRef> {
    parts.sort_by_key(|part| !part.counts);
    let counted = parts.iter().filter(|part| part.counts).count();
    let mut node = Node::new(id.into(), "tpu combine", crate::logic::ALL)
        .setting("pieces with weights of their own", counted)
        .digest("the expected nets", identity);
    for part in &parts {
        node = node.input(part.name.clone(), &Input::Output(part.node, TreePath::new(BMODEL)?));
    }
    Ok(graph.add(node, move |run| {
        let finished = run.finished();
        let contents = parts
            .iter()
            .map(|part| finished.content(part.node, BMODEL))
            .collect::<Result<Vec<_>>>()?;
        run.store()
            .prefetch(contents.iter().filter_map(|content| content.sections.first().copied()))?;
        let tables = contents
            .iter()
            .map(|content| bmodel::edit(run.store(), content))
            .collect::<Result<_>>()?;
        let combined = bmodel::save(run.store(), mlkiln_bmodel::combine(tables)?)?;
        let (size, expected) = (
            combined.size(),
            contents[..counted].iter().map(|content| content.size()).sum::<u64>(),
        );
        ensure!(
            size as f64 <= expected as f64 * SIZE_ALLOWANCE,
            "the combined bmodel would have {size} bytes, but its pieces account for {expected}: \
             pieces that should share their weights do not, so it might not fit the device"
        );
        check(&bmodel::load(run.store(), &combined)?.nets())?;
        run.output(BMODEL, combined)
    }))
}
