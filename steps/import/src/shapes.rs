//! The key `input_shapes`: reading it, and pairing its shapes with a model's inputs.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use mlkiln_onnx::{Dimension, Summary, Value};
use mlkiln_plan::{Setting, Settings, Type};
use serde::{Deserialize, Serialize};

/// The length of each dimension of one input.
pub type Shape = Vec<u64>;

const SHAPE: Type = Type::List(&Type::Integer(0, u32::MAX as u64));

/// The key, for the table of every kind that reads [`InputShapes`].
pub const INPUT_SHAPES: Setting = Setting::new(
    "input_shapes",
    Type::Either(&[Type::Map(&SHAPE), Type::List(&SHAPE)]),
    "The shapes of the model's inputs, by input name or in order.",
);

/// The value of `input_shapes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum InputShapes {
    /// `{ image = [1, 3, 8, 8] }`. It need not name every input.
    ByName(BTreeMap<String, Shape>),
    /// `[[1, 3, 8, 8]]`, or for a model with one input, `[1, 3, 8, 8]`.
    InOrder(Vec<Shape>),
}

impl InputShapes {
    /// The target's shapes, which are empty if the key is not set.
    pub fn read(settings: &Settings) -> Result<Self> {
        let written = settings.json(INPUT_SHAPES.name).map(serde_json::from_value).transpose()?;
        Ok(written.unwrap_or(Self::InOrder(Vec::new())))
    }

    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::ByName(shapes) => shapes.is_empty(),
            Self::InOrder(shapes) => shapes.is_empty(),
        }
    }

    /// What it means for a model with one input. Settings put a lone value into a list, so
    /// `[1, 3, 8, 8]` arrives as four shapes of one dimension.
    pub(crate) fn for_one_input(&self) -> Self {
        match self {
            Self::InOrder(shapes) if shapes.len() > 1 && shapes.iter().all(|s| s.len() == 1) => {
                Self::InOrder(vec![shapes.concat()])
            }
            other => other.clone(),
        }
    }

    /// The shape that was written for each of `inputs`, if one was.
    pub fn of_each(&self, inputs: &[Value]) -> Result<Vec<Option<Shape>>> {
        match if inputs.len() == 1 { self.for_one_input() } else { self.clone() } {
            Self::ByName(mut shapes) => {
                let each = inputs.iter().map(|input| shapes.remove(&input.name)).collect();
                if let Some(name) = shapes.keys().next() {
                    bail!("the model has no input `{name}`; it has {}", describe_inputs(inputs));
                }
                Ok(each)
            }
            Self::InOrder(shapes) if shapes.is_empty() => Ok(vec![None; inputs.len()]),
            Self::InOrder(shapes) => {
                ensure!(
                    shapes.len() == inputs.len(),
                    "`input_shapes` has {} shapes, but the model's inputs are {}",
                    shapes.len(),
                    describe_inputs(inputs)
                );
                Ok(shapes.into_iter().map(Some).collect())
            }
        }
    }

    /// The shape of each input that the model leaves dynamic and these shapes fix. A dimension's
    /// name stands for one length in all inputs, so fixing one input may fix others.
    pub(crate) fn fix_dynamic(&self, model: &Summary) -> Result<BTreeMap<String, Shape>> {
        let written = self.of_each(&model.inputs)?;
        let mut lengths = BTreeMap::new();
        for (input, shape) in model.inputs.iter().zip(&written) {
            if let Some(shape) = shape {
                bind_dimensions(input, shape, &mut lengths)?;
            }
        }
        let length = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => Some(*length),
            Dimension::Dynamic(name) => lengths.get(name).copied(),
        };
        let inputs = model.inputs.iter().zip(written);
        let dynamic = inputs.filter(|(input, _)| input.fixed_shape().is_none());
        let fixed = dynamic.filter_map(|(input, written)| {
            let shape = written.or_else(|| input.shape.as_ref()?.iter().map(length).collect())?;
            Some((input.name.clone(), shape))
        });
        Ok(fixed.collect())
    }

    /// What to say, and what to advise, if these shapes leave an input of `model` dynamic.
    pub(crate) fn left_dynamic(&self, model: &Summary) -> Result<Option<(String, String)>> {
        let fixed = self.fix_dynamic(model)?;
        let is_dynamic = |input: &&Value| {
            input.element != 0 && input.fixed_shape().is_none() && !fixed.contains_key(&input.name)
        };
        let dynamic: Vec<_> = model.inputs.iter().filter(is_dynamic).collect();
        let Some(first) = dynamic.first() else { return Ok(None) };
        let example = format!("input_shapes = {{ {:?} = {} }}", first.name, first.shape_text());
        let message = format!(
            "these inputs have dynamic shapes, which C cannot have: {}",
            describe_inputs(dynamic)
        );
        Ok(Some((message, format!("give them numbers in `{example}`"))))
    }
}

/// Checks that `input` can have `shape`, and adds the length of each named dimension to `lengths`.
fn bind_dimensions(
    input: &Value,
    shape: &[u64],
    lengths: &mut BTreeMap<String, u64>,
) -> Result<()> {
    let Some(declared) = &input.shape else { return Ok(()) };
    let misfit = || {
        let declared = input.shape_text();
        format!("the input `{}` has the shape {declared}, so it cannot be {shape:?}", input.name)
    };
    ensure!(declared.len() == shape.len(), misfit());
    for (dimension, &length) in declared.iter().zip(shape) {
        match dimension {
            Dimension::Fixed(fixed) => ensure!(*fixed == length, misfit()),
            Dimension::Dynamic(name) if name.is_empty() => {}
            Dimension::Dynamic(name) => {
                let first = *lengths.entry(name.clone()).or_insert(length);
                ensure!(
                    first == length,
                    "the dimension `{name}` cannot be both {first} and {length}"
                );
            }
        }
    }
    Ok(())
}

/// Inputs for a message, as in "`image` [batch, 3, 8, 8], `mask` [8]".
pub fn describe_inputs<'a>(inputs: impl IntoIterator<Item = &'a Value>) -> String {
    let describe = |input: &Value| format!("`{}` {}", input.name, input.shape_text());
    inputs.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}
