//! Where a weight's values come from. Nothing is read or computed until a compile or a link asks.

use std::io::{self, Cursor, Read};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use mlkiln_cache::Digest;
use mlkiln_tpu::{DType, Weight};
use serde::Serialize;

use crate::checkpoint::{Dtype, Tensor};
use crate::native::mlir::Element;
use crate::native::packing::{Format, Packing, transpose};
use crate::native::rotary::{Rotary, Wave};

/// The values of one weight.
pub enum Values {
    Tensor(Tensor),
    Transposed(Tensor),
    /// The first, second or third part of a tensor that holds those of query, key and value. A matrix
    /// is transposed.
    Third(Tensor, usize),
    Packed(Packed),
    Order(Order),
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
    pub part: QuantizedArray,
}

/// One of the arrays that make up a quantised matrix, with the tensor that stores it.
pub enum QuantizedArray {
    Values(Tensor, Option<Order>),
    Scales(Tensor),
    /// The zero points. A symmetric matrix stores none.
    Zeros(Option<Tensor>),
}

/// The group of each input of an act-order matrix.
#[derive(Clone)]
pub struct Order {
    pub tensor: Tensor,
    pub packing: Packing,
}

/// How an operation wants a pre-quantised matrix.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Arrangement {
    /// A row per output.
    Rows,
    /// A row per output, with two zero points a byte: gate and up of a fused MLP.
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
            digest: recipe_digest("rotary tables", &rotary),
            rotary,
            computed: Default::default(),
        })
    }

    fn weight(self: &Arc<Self>, name: &str, wave: Wave) -> Weight {
        let tables = self.clone();
        Weight::computed(
            name,
            DType::F32,
            recipe_digest("rotary table", &(self.digest, wave)),
            move || {
                Ok(tables.computed[wave as usize]
                    .get_or_init(|| bytes(tables.rotary.table(wave)))
                    .clone())
            },
        )
    }
}

/// The identity of values that this front end computes from `ingredients`.
fn recipe_digest(name: &'static str, ingredients: &impl Serialize) -> Digest {
    Digest::of_value(name, &(crate::logic::NATIVE, ingredients))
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
    let (dtype, computed) = (float_type(tensor), tensor.clone());
    let weight = match tensor.recipe {
        None => Weight::tensor(name, dtype, tensor.source.clone()),
        Some(_) => {
            Weight::streamed(name, dtype, tensor.digest(), tensor.size(), move || computed.reader())
        }
    };
    weight.labelled(label(tensor))
}

/// A tensor is checked against its digest at its end, so each third is read with the other two.
fn third(name: &str, tensor: Tensor, index: usize) -> Weight {
    let (dtype, label, size) = (float_type(&tensor), label(&tensor), tensor.size() / 3);
    let (recipe, is_matrix) =
        (recipe_digest("third", &(tensor.digest(), index)), tensor.shape.len() == 2);
    let weight = Weight::streamed(name, dtype, recipe, size, move || {
        let (mut whole, mut part) = (tensor.reader()?, Vec::with_capacity(size as usize));
        io::copy(&mut whole.by_ref().take(size * index as u64), &mut io::sink())?;
        whole.by_ref().take(size).read_to_end(&mut part)?;
        io::copy(&mut whole, &mut io::sink())?;
        Ok(Box::new(Cursor::new(part)))
    });
    if is_matrix { weight.transposed() } else { weight }.labelled(label)
}

impl Values {
    /// The type that the module declares.
    pub fn element(&self) -> Element {
        match self {
            Self::Packed(Packed {
                part: QuantizedArray::Values(..) | QuantizedArray::Zeros(_),
                ..
            }) => Element::U8,
            _ => Element::F32,
        }
    }

    /// The weight `name` of this shape, for the compiler or the linker.
    pub fn into_weight(self, name: &str, shape: &[u64], tables: &Arc<Tables>) -> Weight {
        let count = shape.iter().product::<u64>() as usize;
        match self {
            Self::Tensor(tensor) => stored(name, &tensor),
            Self::Transposed(tensor) => stored(name, &tensor).transposed(),
            Self::Third(tensor, index) => third(name, tensor, index),
            Self::Packed(packed) => packed.weight(name),
            Self::Order(order) => order.weight(name),
            Self::Cosines => tables.weight(name, Wave::Cosine),
            Self::Sines => tables.weight(name, Wave::Sine),
            Self::CausalMask => Weight::computed(
                name,
                DType::F32,
                recipe_digest("causal mask", &count),
                move || {
                    let side = count.isqrt();
                    Ok(bytes((0..count).map(|i| if i % side > i / side { -1e9 } else { 0.0 })))
                },
            ),
            Self::Filled(value) => {
                let recipe = recipe_digest("filled", &(value, count));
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
            (QuantizedArray::Values(..), Arrangement::FusedDown) => {
                [groups / 2, outputs * packing.group]
            }
            (QuantizedArray::Values(..), _) => [outputs, inputs * packing.bits / 8],
            (QuantizedArray::Scales(_), Arrangement::FusedDown) => [groups, outputs],
            (QuantizedArray::Scales(_), _) | (QuantizedArray::Zeros(_), Arrangement::Rows) => {
                [outputs, groups]
            }
            (QuantizedArray::Zeros(_), Arrangement::FusedRows) => [outputs, groups / 2],
            (QuantizedArray::Zeros(_), Arrangement::FusedDown) => [groups / 2, outputs],
        }
    }

    fn weight(self, name: &str) -> Weight {
        let Self { packing, arrangement, .. } = self;
        let (outputs, groups) = (self.outputs as usize, packing.groups(self.inputs) as usize);
        let recipe = |part: &str, tensor: &Tensor, order: Option<&Order>| {
            let sources = (tensor.digest(), order.map(|order| order.tensor.digest()));
            recipe_digest("unpacked", &(part, packing, arrangement, outputs, sources))
        };
        match self.part {
            QuantizedArray::Scales(tensor) => {
                let by_output = matches!(packing.format, Format::Compressed { .. });
                let weight = stored(name, &tensor);
                if by_output || arrangement == Arrangement::FusedDown {
                    weight
                } else {
                    weight.transposed()
                }
            }
            QuantizedArray::Values(tensor, order) => {
                let (recipe, label) = (recipe("values", &tensor, order.as_ref()), label(&tensor));
                let unpack = move || {
                    let rows = packing.values(tensor.read()?, outputs);
                    Ok(match (&order, arrangement) {
                        (Some(order), _) => packing.reorder(&rows, &order.inputs()?),
                        (None, Arrangement::FusedDown) => {
                            by_runs(&rows, outputs, packing.group as usize)
                        }
                        (None, _) => rows,
                    })
                };
                Weight::computed(name, DType::U8, recipe, unpack).labelled(label)
            }
            QuantizedArray::Zeros(Some(tensor)) => {
                let (recipe, label) = (recipe("zeros", &tensor, None), label(&tensor));
                let unpack = move || {
                    let zeros = packing.zeros(&tensor.source.read()?, outputs);
                    let paired = || {
                        zeros.chunks_exact(2).map(|pair| pair[0] | pair[1] << 4).collect::<Vec<_>>()
                    };
                    Ok(match arrangement {
                        Arrangement::FusedRows => paired(),
                        Arrangement::FusedDown => transpose(&paired(), groups / 2),
                        Arrangement::Rows => zeros,
                    })
                };
                Weight::computed(name, DType::U8, recipe, unpack).labelled(label)
            }
            QuantizedArray::Zeros(None) => {
                let (middle, count) = (1u8 << (packing.bits - 1), outputs * groups);
                let recipe = recipe_digest("filled bytes", &(middle, count));
                Weight::computed(name, DType::U8, recipe, move || Ok(vec![middle; count]))
            }
        }
    }
}

/// The first `run` bytes of every row, then the next, and so on.
fn by_runs(bytes: &[u8], rows: usize, run: usize) -> Vec<u8> {
    let row = bytes.len() / rows;
    let starts = (0..row).step_by(run).flat_map(|column| (0..rows).map(move |r| r * row + column));
    starts.map(|start| &bytes[start..start + run]).collect::<Vec<_>>().concat()
}

impl Order {
    /// The inputs, sorted by group.
    fn inputs(&self) -> Result<Vec<usize>> {
        let Tensor { source, name, file, .. } = &self.tensor;
        let stored = source.read()?;
        let groups = stored.as_chunks::<4>().0;
        let mut inputs: Vec<_> = (0..groups.len()).collect();
        inputs.sort_by_key(|&input| i32::from_le_bytes(groups[input]));
        let sorted: Vec<_> = inputs.iter().flat_map(|&input| groups[input]).collect();
        ensure!(
            sorted == self.packing.plain_order(groups.len() as u64),
            "{file}: tensor {name} does not deal the inputs into equal groups of {}; \
             check `quantization_config` in config.json",
            self.packing.group
        );
        Ok(inputs)
    }

    fn weight(self, name: &str) -> Weight {
        let recipe = recipe_digest("order", &(self.packing, self.tensor.source.blob()));
        Weight::computed(name, DType::F32, recipe, move || {
            Ok(bytes(self.inputs()?.into_iter().map(|input| input as f32)))
        })
    }
}
