//! The names of the nodes' outputs, and of the files in a job's folder.

/// The output of a piece's node, of a template's and of a combining node.
pub const BMODEL: &str = "model.bmodel";
/// A second output of a piece that saves the addresses of its inputs and outputs.
pub const IO_CONFIG: &str = file::IO_CONFIG;
/// The output of a `:lowered` node: the module in the `tpu` dialect.
pub const LOWERED: &str = file::LOWERED;
/// The output of a template that says where each weight lies in the coefficient section.
pub(crate) const LAYOUT: &str = "layout.json";
/// The output of a template with the bytes of the coefficient section that no checkpoint changes.
pub(crate) const CONSTANTS: &str = "constants";
/// The output of a `:weights` node: a coefficient section, but for the tables at its end.
pub(crate) const COEFFICIENTS: &str = "coefficients";

/// The files of a compile, relative to its folder.
pub(crate) mod file {
    pub const TOP: &str = "top.mlir";
    pub const TOP_WEIGHTS: &str = "top_weights.npz";
    pub const LOWERED: &str = "tpu.mlir";
    pub const LOWERED_WEIGHTS: &str = "tpu_weights.npz";
    pub const ADDRESSED: &str = "final.mlir";
    /// Copies of the module with its addresses, and of its weights, if the bmodel gets no weights.
    pub const PLACED: &str = "placed.mlir";
    pub const PLACED_WEIGHTS: &str = "placed.npz";
    pub const BMODEL: &str = "piece.bmodel";
    /// Written beside the bmodel: the commands that each operation got.
    pub const OPERATIONS: &str = "piece.bmodel.json";
    pub const LAYER_GROUP_CONFIG: &str = "layer_group_config.json";
    pub const IO_CONFIG: &str = "io_alone_config.json";
}
