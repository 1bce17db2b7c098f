//! What kind of Torch-dialect module an import has made.

use serde::{Deserialize, Serialize};

use super::census::Census;

/// How a census starts the name of an ONNX operator.
pub const ONNX_OP: &str = "torch.operator \"onnx.";

/// What an imported module holds, which decides how it gets to the Torch backend contract.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Form {
    Onnx,
    Export,
    ScriptModule,
    ScriptFunction,
    /// It has operators that are not PyTorch's own, for `passes` or a backend to convert.
    Custom,
    /// It has `torch_c` ops, so it is past that contract already.
    PartlyConverted,
}

impl Form {
    pub fn of(census: &Census) -> Self {
        let is_custom = |name: &str| {
            name.strip_prefix("torch.operator \"").is_some_and(|name| !name.starts_with("torch."))
        };
        let signs = [
            (census.has(ONNX_OP), Self::Onnx),
            (census.has("torch_c."), Self::PartlyConverted),
            (census.has("torch.nn_module"), Self::ScriptModule),
            (census.has_mutable_tensors, Self::ScriptFunction),
            (census.names().any(is_custom), Self::Custom),
        ];
        signs.into_iter().find(|(found, _)| *found).map_or(Self::Export, |(_, form)| form)
    }

    /// The passes that bring such a module to the Torch backend contract.
    pub fn pipeline(self) -> &'static str {
        match self {
            Self::Onnx => {
                "torch-onnx-to-torch-backend-pipeline,torch-verify-backend-contract-no-decompositions"
            }
            Self::Export => {
                "func.func(torch-match-quantized-custom-ops),\
                 torchdynamo-export-to-torch-backend-pipeline"
            }
            Self::ScriptModule => "torchscript-module-to-torch-backend-pipeline",
            Self::ScriptFunction => "torch-function-to-torch-backend-pipeline",
            // The pipeline for exports, but for its pass that refuses every unknown operator.
            Self::Custom => {
                "inline,func.func(canonicalize,torch-decompose-complex-ops,\
                 torch-recompose-complex-ops,canonicalize)"
            }
            Self::PartlyConverted => "",
        }
    }
}
