//! A piece as a front end describes it, and as a node reads it.

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_graph::{Finished, Input, Node, NodeRef};

use crate::deploy::Deploy;
use crate::module::Module;
use crate::paths::IO_CONFIG;
use crate::tensor::Tensor;
use crate::weight::{Data, Weight};

/// One module to make a bmodel of.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The `PIECE` in its nodes' ids. The net is named after the module instead.
    pub name: String,
    /// The module, in the `top` dialect. Its `module.weight_file` may name any file.
    pub mlir: Input,
    /// The values of each `top.Weight`. Others may be among them, but they enter the key too.
    pub weights: Vec<Weight>,
    /// The options of the compile.
    pub deploy: Deploy,
    /// For a decode stage: the node of the piece whose [`IO_CONFIG`] it must follow.
    pub io_config: Option<NodeRef>,
    /// Whether the weights may be linked into a template instead of being compiled.
    pub link: bool,
}

/// A piece whose inputs have been read: all that decides what the compiler makes of it.
#[derive(Clone)]
pub(crate) struct LoadedPiece {
    pub module: Module,
    /// One for each of the module's weights, in their order.
    pub tensors: Vec<Tensor>,
    pub deploy: Deploy,
    /// The addresses that inputs and outputs must have.
    pub io_config: Option<String>,
}

impl Piece {
    /// Keys `node` on the options, the MLIR and the weights.
    pub(crate) fn declare(&self, node: Node) -> Result<Node> {
        let mut node = declare_options(node, &self.deploy)?.input("MLIR", &self.mlir);
        if let Some(producer) = self.io_config {
            let config = Input::Output(producer, TreePath::new(IO_CONFIG)?);
            node = node.input("addresses of inputs and outputs", &config);
        }
        let mut weights: Vec<_> = self.weights.iter().collect();
        weights.sort_by_key(|weight| weight.name());
        for weight in weights {
            node = node.digest(format!("tensor {}", weight.name()), weight.digest());
        }
        Ok(node)
    }

    /// The nodes whose outputs [`load`](Self::load) reads.
    pub(crate) fn producers(&self) -> Vec<NodeRef> {
        let mlir = if let Input::Output(node, _) = self.mlir { Some(node) } else { None };
        mlir.into_iter().chain(self.io_config).collect()
    }

    /// Reads the MLIR, and pairs its weights with their values. The values are not read.
    pub(crate) fn load(&self, finished: &Finished) -> Result<LoadedPiece> {
        let module = Module::parse(&finished.read_input(&self.mlir)?)?;
        let io_config = self.io_config.map(|node| finished.read(node, IO_CONFIG)).transpose()?;
        let io_config = io_config.map(String::from_utf8).transpose()?;
        Ok(LoadedPiece {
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
            Data::Streamed { size, .. } => *size,
            Data::Computed(..) => 0,
        };
        self.weights.iter().map(|weight| size(weight) / weight.dtype.size() as u64).sum()
    }
}

/// Keys `node` on each option of `deploy`, but for the flags that are off.
pub(crate) fn declare_options(node: Node, deploy: &Deploy) -> Result<Node> {
    let serde_json::Value::Object(options) = serde_json::to_value(deploy)? else {
        unreachable!("it is a struct")
    };
    let set = options.into_iter().filter(|(_, value)| *value != false);
    Ok(set.fold(node, |node, (name, value)| match value.as_str() {
        Some(text) => node.setting(name, text),
        None => node.setting(name, value),
    }))
}
