//! The pieces that take token ids to scores, with the weights that are delivered.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Digest, Store, Tree, TreePath};
use mlkiln_graph::{Finished, Graph, Input, Node, NodeRef};
use mlkiln_interpret::{Element, Matrix, Net, Stored, parse};
use mlkiln_plan::Settings;
use mlkiln_tpu::Compiler;
use mlkiln_tpu::unpack::Readback;

use crate::built::Built;
use crate::checkpoint::Dtype;
use crate::config_folder::EMBEDDING_FILE;
use crate::native::FloatModel;

/// Finds the pieces of a target.
pub struct BuiltPieces {
    compiler: Arc<Compiler>,
    target: String,
    host_embedding: Option<BuiltPiece>,
}

/// A piece that can be loaded as a net.
#[derive(Clone)]
pub struct BuiltPiece {
    /// Such as `block_3`.
    pub name: String,
    weights: Weights,
}

/// Where a piece's weights are.
#[derive(Clone)]
enum Weights {
    Bmodel(Readback),
    /// In [`EMBEDDING_FILE`] among the outputs of `config`. `module` looks tokens up in it.
    EmbeddingFile {
        config: NodeRef,
        element: Element,
        module: String,
    },
}

impl BuiltPieces {
    /// Fails for a target that has no bmodel.
    pub fn of(compiler: Arc<Compiler>, settings: &Settings, built: &Built) -> Result<Self> {
        ensure!(
            !built.options.only_mlir,
            settings
                .problem("only_mlir", format_args!("{} has no bmodel to run", settings.name()))
                .help("remove `only_mlir`")
        );
        let host_embedding = built.host_embedding.map(|dtype| {
            let module = FloatModel::new(&built.checkpoint, &built.options, 1)?.embedding.text;
            let element = if dtype == Dtype::BF16 { Element::Bf16 } else { Element::F16 };
            let weights = Weights::EmbeddingFile { config: built.config, element, module };
            anyhow::Ok(BuiltPiece { name: "embedding".to_owned(), weights })
        });
        Ok(Self {
            compiler,
            target: settings.name().to_owned(),
            host_embedding: host_embedding.transpose()?,
        })
    }

    /// The embedding, the blocks and lm_head. The target's [model](Built::model) must have been reached.
    pub fn add(&self, graph: &Graph) -> Result<Vec<BuiltPiece>> {
        let subjects = self.compiler.subjects(&self.target);
        let find = |name: &str| subjects.iter().find(|subject| subject.name() == name);
        let blocks = (0..).map_while(|layer| find(&format!("block_{layer}")));
        let lm_head = find("lm_head").context("internal error: the model has no lm_head")?;
        let compiled =
            find("embedding").into_iter().chain(blocks).chain([lm_head]).map(|subject| {
                let weights = Weights::Bmodel(self.compiler.readback(graph, subject)?);
                Ok(BuiltPiece { name: subject.name().to_owned(), weights })
            });
        self.host_embedding.clone().map(Ok).into_iter().chain(compiled).collect()
    }
}

impl BuiltPiece {
    /// Keys `node` on the piece, and lets it [`load`](Self::load) it.
    pub fn declare(&self, node: Node) -> Result<Node> {
        match &self.weights {
            Weights::Bmodel(readback) => readback.declare(node),
            Weights::EmbeddingFile { config, module, element } => Ok(node
                .digest("the structure of the net", Digest::of(module))
                .setting("element", format_args!("{element:?}"))
                .input(EMBEDDING_FILE, &Input::Output(*config, TreePath::new(EMBEDDING_FILE)?))),
        }
    }

    /// The piece's net, for a node that has [declared](Self::declare) it.
    pub fn load(&self, finished: &Finished) -> Result<Net> {
        match &self.weights {
            Weights::Bmodel(readback) => self.net(finished.store(), &readback.files(finished)?),
            Weights::EmbeddingFile { config, .. } => {
                self.net(finished.store(), &finished.record(*config)?.outputs)
            }
        }
    }

    /// Adds the goal `id`, which passes the piece's net to `take`, with positions in float32.
    pub fn add_goal(
        &self,
        graph: &Graph,
        id: String,
        take: impl Fn(Net) + Send + Sync + 'static,
    ) -> NodeRef {
        let files = match &self.weights {
            Weights::Bmodel(readback) => readback.add_view(graph, id.clone()),
            Weights::EmbeddingFile { config, .. } => *config,
        };
        let piece = self.clone();
        graph.goal(id, files, move |finished| {
            let files = &finished.record(files)?.outputs;
            let mut net = piece.net(finished.store(), files)?;
            if let Weights::Bmodel(readback) = &piece.weights {
                readback.unround_positions(finished.store(), files, &mut net)?;
            }
            take(net);
            Ok(())
        })
    }

    fn net(&self, store: &Store, files: &Tree) -> Result<Net> {
        match &self.weights {
            Weights::Bmodel(readback) => readback.net(store, files),
            Weights::EmbeddingFile { element, module, .. } => Net::load(parse(module)?, |weight| {
                let file = files.get(EMBEDDING_FILE).context("the embedding's file is missing")?;
                let matrix = Matrix::new(weight.size, *element, store.read_content(file)?)?;
                Ok(Stored { matrix, transposed: false })
            }),
        }
    }
}
