//! What a runtime program sees of a bmodel: nets, their stages, and their inputs and outputs.

use serde::Serialize;

use crate::table::{Span, Table, little_endian};

/// Element types by their number in the file.
const DATA_TYPES: [&str; 11] = [
    "float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32", "bfloat16",
    "int4", "uint4",
];

/// A network that a program can run by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Net {
    /// The name by which a program asks for the net.
    pub name: String,
    /// 0 for `basic`, 1 for `io_alone`; the compiler's `bmodel.fbs` lists the others.
    pub addr_mode: u32,
    /// For a part of a net that is split over devices: the name of the whole, and this part's device.
    pub part_of: Option<(String, u32)>,
    /// The shapes that it was compiled for.
    pub stages: Vec<Stage>,
}

/// A net, compiled for one set of shapes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Stage {
    /// The inputs, in order.
    pub inputs: Vec<Port>,
    /// The outputs, in order.
    pub outputs: Vec<Port>,
    /// Whether the shapes are only upper limits.
    pub dynamic: bool,
    /// The size of the stage's weights, in bytes.
    pub weight_bytes: u64,
}

/// An input or an output of a net.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Port {
    /// The name of the tensor.
    pub name: String,
    /// The element type, spelled as `model_tool --info` does.
    pub data_type: &'static str,
    /// The length of each axis.
    pub shape: Vec<u64>,
}

impl Net {
    pub(crate) fn of(net: &Table<Span>) -> Self {
        let whole =
            |cascade: &Table<Span>| (cascade.text("main_name"), cascade.number("device_id") as u32);
        Self {
            name: net.text("name"),
            addr_mode: net.number("addr_mode") as u32,
            part_of: net.tables("cascade").first().map(whole).filter(|(name, _)| !name.is_empty()),
            stages: net.tables("parameter").iter().map(Stage::of).collect(),
        }
    }
}

impl Stage {
    fn of(stage: &Table<Span>) -> Self {
        let ports = |field| stage.tables(field).iter().map(Port::of).collect();
        let weights =
            stage.tables("coeff_mem").first().and_then(|table| table.binary("binary_coeff"));
        Self {
            inputs: ports("input_tensor"),
            outputs: ports("output_tensor"),
            dynamic: stage.number("is_dynamic") != 0,
            weight_bytes: weights.map_or(0, |span| span.size),
        }
    }
}

impl Port {
    pub(crate) fn of<B>(tensor: &Table<B>) -> Self {
        let dimensions = tensor.tables("shape").first().map_or(&[][..], |shape| shape.bytes("dim"));
        Self {
            name: tensor.text("name"),
            data_type: DATA_TYPES.get(tensor.number("data_type") as usize).unwrap_or(&"unknown"),
            shape: dimensions.chunks_exact(8).map(little_endian).collect(),
        }
    }
}
