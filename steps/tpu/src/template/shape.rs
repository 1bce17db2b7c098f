//! What pieces must have in common to share a template.

use anyhow::Result;
use mlkiln_cache::Digest;
use mlkiln_graph::Node;

use super::probe::Probe;
use crate::module::{DeclaredWeight, Renumbering};
use crate::piece::{LoadedPiece, declare_options};
use crate::tensor::Tensor;

/// A piece without its layer number. The values of the weights that are probed do not count.
pub(crate) struct Shape(LoadedPiece);

impl Shape {
    /// Why no other piece or checkpoint could share a template with `piece`, if none could.
    pub fn obstacle(piece: &LoadedPiece) -> Option<String> {
        let weights = &piece.module.weights;
        if piece.deploy.num_device > 1 {
            return Some("its weights are split over devices".into());
        }
        if !weights.iter().any(DeclaredWeight::is_probed) {
            return Some("it has no weights to link".into());
        }
        let belongs_to_a_layer =
            |weight: &DeclaredWeight| Renumbering::within(&weight.name).is_some();
        let own =
            weights.iter().find(|weight| !weight.is_probed() && belongs_to_a_layer(weight))?;
        let user = own.uses.first().map_or("", |(operation, _)| operation);
        Some(format!("it has a weight of {user}, whose values may decide what the compiler does"))
    }

    /// The shape of `piece`.
    pub fn of(piece: &LoadedPiece) -> Result<Self> {
        let (module, renumbering) = piece.module.for_first_layer()?;
        // Renumbering keeps the order of names, so the weights of both modules pair up.
        let pair = |(declared, real): (&DeclaredWeight, &Tensor)| Tensor {
            declared: declared.clone(),
            weight: real.weight.clone(),
        };
        let tensors = module.weights.iter().zip(&piece.tensors).map(pair).collect();
        let io_config = piece.io_config.as_ref().map(|config| match &renumbering {
            Some(names) => config.replace(&names.real, &names.first),
            None => config.clone(),
        });
        Ok(Self(LoadedPiece { module, tensors, deploy: piece.deploy.clone(), io_config }))
    }

    /// Equal for two pieces that can share one template.
    pub fn digest(&self) -> Digest {
        let LoadedPiece { module, deploy, io_config, .. } = &self.0;
        let unprobed: Vec<_> = self.unprobed().map(|tensor| tensor.weight.digest()).collect();
        Digest::of_value("shape", &(&module.text, deploy, io_config, unprobed))
    }

    /// Keys a template's node on the shape.
    pub(super) fn declare(&self, node: Node) -> Result<Node> {
        let LoadedPiece { module, deploy, io_config, .. } = &self.0;
        let mut node = declare_options(node, deploy)?.digest("MLIR", Digest::of(&module.text));
        if let Some(config) = io_config {
            node = node.digest("addresses of inputs and outputs", Digest::of(config));
        }
        for tensor in self.unprobed() {
            node = node.digest(format!("tensor {}", tensor.declared.name), tensor.weight.digest());
        }
        Ok(node)
    }

    /// The piece with the weights of the first checkpoint that had this shape.
    pub(super) fn piece(&self) -> &LoadedPiece {
        &self.0
    }

    /// How many elements its weights have.
    pub(super) fn elements(&self) -> u64 {
        self.0.module.weights.iter().map(|weight| weight.count() as u64).sum()
    }

    /// The piece to compile. Each `round` gives other probes.
    pub(super) fn with_probes(&self, round: u32) -> LoadedPiece {
        let mut piece = self.0.clone();
        for (tensor, number) in piece.tensors.iter_mut().zip(1..) {
            if tensor.declared.is_probed() {
                tensor.weight = Probe::weight(&tensor.declared, round << 24 | number);
            }
        }
        piece
    }

    /// The weights that a template is compiled with as they are.
    fn unprobed(&self) -> impl Iterator<Item = &Tensor> {
        self.0.tensors.iter().filter(|tensor| !tensor.declared.is_probed())
    }
}
