//! Where a weight's values come from. Nothing is read or computed until a compile or a link asks.

use std::sync::{Arc, OnceLock};

use mlkiln_cache::Digest;
use mlkiln_tpu::{DType, Weight};
use serde::Serialize;

use crate::checkpoint::{Dtype, Tensor};
use crate::mlir::Element;
use crate::packing::{Format, Packing, transpose};
use crate::rotary::Rotary;

/// The values of one weight.
pub enum Values {
    Tensor(Tensor),
    Transposed(Tensor),
    Packed(Packed),
    Cosines,
    Sines,
    /// A square that hides later tokens from earlier ones.
    CausalMask,
    Filled(f32),
    Listed(Vec<f32>),
}

/// One of the three weights of a pre-quantised matrix.
pub struct Packed {
    pub packing: Packing,
    pub outputs: u64,
    pub inputs: u64,
    pub arrangement: Arrangement,
    pub part: Part,
}

/// Which one, and the tensor that holds it.
pub enum Part {
    Values(Tensor),
    Scales(Tensor),
    /// None if the matrix is symmetric.
    Zeros(Option<Tensor>),
}

/// How an operation wants a pre-quantised matrix.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Arrangement {
    /// A row per output.
    Rows,
    /// The same with two zero points a byte: gate and up of a fused MLP.
    FusedRows,
    /// Down of a fused MLP: a row per two groups of inputs.
    FusedDown,
}

/// A model's rotary tables, computed at most once for all its blocks.
pub struct Tables {
    rotary: Rotary,
    pub digest: Digest,
    computed: [OnceLock<Vec<u8>>; 2],
}

impl Tables {
    pub fn new(rotary: Rotary) -> Arc<Self> {
        Arc::new(Self {
            digest: Digest::of_value("rotary tables 1", &rotary),
            rotary,
            computed: Default::default(),
        })
    }

    fn weight(self: &Arc<Self>, name: &str, index: usize, function: fn(f64) -> f64) -> Weight {
        let tables = self.clone();
        Weight::computed(
            name,
            DType::F32,
            Digest::of_value("rotary table", &(self.digest, index)),
            move || {
                Ok(tables.computed[index]
                    .get_or_init(|| bytes(tables.rotary.table(function)))
                    .clone())
            },
        )
    }
}

fn bytes(values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    values.into_iter().flat_map(f32::to_le_bytes).collect()
}

/// The type of a tensor that is known to hold floats.
fn float_type(tensor: &Tensor) -> DType {
    match tensor.dtype {
        Dtype::BF16 => DType::Bf16,
        Dtype::F16 => DType::F16,
        _ => DType::F32,
    }
}

fn label(tensor: &Tensor) -> String {
    format!("{} in {}", tensor.name, tensor.file)
}

fn stored(name: &str, tensor: &Tensor) -> Weight {
    Weight::tensor(name, float_type(tensor), tensor.source.clone()).labelled(label(tensor))
}

impl Values {
    /// The type that the module declares.
    pub fn element(&self) -> Element {
        match self {
            Self::Packed(Packed { part: Part::Values(_) | Part::Zeros(_), .. }) => Element::U8,
            _ => Element::F32,
        }
    }

    /// The weight `name` of this shape, for the compiler or the linker.
    pub fn into_weight(self, name: &str, shape: &[u64], tables: &Arc<Tables>) -> Weight {
        let count = shape.iter().product::<u64>() as usize;
        match self {
            Self::Tensor(tensor) => stored(name, &tensor),
            Self::Transposed(tensor) => stored(name, &tensor).transposed(),
            Self::Packed(packed) => packed.weight(name),
            Self::Cosines => tables.weight(name, 0, f64::cos),
            Self::Sines => tables.weight(name, 1, f64::sin),
            Self::CausalMask => Weight::computed(
                name,
                DType::F32,
                Digest::of_value("causal mask 1", &count),
                move || {
                    let side = count.isqrt();
                    Ok(bytes((0..count).map(|i| if i % side > i / side { -1e9 } else { 0.0 })))
                },
            ),
            Self::Filled(value) => {
                let recipe = Digest::of_value("filled", &(value, count));
                Weight::computed(name, DType::F32, recipe, move || {
                    Ok(value.to_le_bytes().repeat(count))
                })
            }
            Self::Listed(values) => Weight::bytes(name, DType::F32, bytes(values)),
        }
    }
}

impl Packed {
    /// The shape that the module declares.
    pub fn shape(&self) -> [u64; 2] {
        let Self { packing, outputs, inputs, .. } = *self;
        let groups = packing.groups(inputs);
        match (&self.part, self.arrangement) {
            (Part::Values(_), Arrangement::FusedDown) => [groups / 2, outputs * packing.group],
            (Part::Values(_), _) => [outputs, inputs * packing.bits / 8],
            (Part::Scales(_), Arrangement::FusedDown) => [groups, outputs],
            (Part::Scales(_), _) | (Part::Zeros(_), Arrangement::Rows) => [outputs, groups],
            (Part::Zeros(_), Arrangement::FusedRows) => [outputs, groups / 2],
            (Part::Zeros(_), Arrangement::FusedDown) => [groups / 2, outputs],
        }
    }

    fn weight(self, name: &str) -> Weight {
        let Self { packing, arrangement, .. } = self;
        let (outputs, groups) = (self.outputs as usize, packing.groups(self.inputs) as usize);
        let unpacked =
            |part: &str, tensor: Tensor, unpack: Box<dyn Fn(Vec<u8>) -> Vec<u8> + Send + Sync>| {
                let recipe = (part, packing, arrangement, outputs, tensor.source.blob());
                let (recipe, label) = (Digest::of_value("unpacked 1", &recipe), label(&tensor));
                Weight::computed(name, DType::U8, recipe, move || Ok(unpack(tensor.source.read()?)))
                    .labelled(label)
            };
        match self.part {
            Part::Scales(tensor) => {
                let by_output = matches!(packing.format, Format::Compressed { .. });
                let weight = stored(name, &tensor);
                if by_output || arrangement == Arrangement::FusedDown {
                    weight
                } else {
                    weight.transposed()
                }
            }
            Part::Values(tensor) => unpacked(
                "values",
                tensor,
                Box::new(move |words| {
                    let rows = packing.values(words, outputs);
                    if arrangement != Arrangement::FusedDown {
                        return rows;
                    }
                    let (run, row) = (packing.group as usize, rows.len() / outputs);
                    let starts = (0..row)
                        .step_by(run)
                        .flat_map(|column| (0..outputs).map(move |r| r * row + column));
                    starts.map(|start| &rows[start..start + run]).collect::<Vec<_>>().concat()
                }),
            ),
            Part::Zeros(Some(tensor)) => unpacked(
                "zeros",
                tensor,
                Box::new(move |words| {
                    let zeros = packing.zeros(&words, outputs);
                    let paired = || {
                        zeros.chunks_exact(2).map(|pair| pair[0] | pair[1] << 4).collect::<Vec<_>>()
                    };
                    match arrangement {
                        Arrangement::FusedRows => paired(),
                        Arrangement::FusedDown => transpose(&paired(), groups / 2),
                        Arrangement::Rows => zeros,
                    }
                }),
            ),
            Part::Zeros(None) => {
                let (middle, count) = (1u8 << (packing.bits - 1), outputs * groups);
                let recipe = Digest::of_value("filled bytes", &(middle, count));
                Weight::computed(name, DType::U8, recipe, move || Ok(vec![middle; count]))
            }
        }
    }
}
