//! The key `input_shapes`, checked against a model's inputs.

use std::collections::BTreeMap;

use mlkiln_onnx::{Dimension, Summary, Value};
use mlkiln_plan::{Problem, Settings, Type};
use serde::{Deserialize, Serialize};

/// One input's shape.
pub const SHAPE: Type = Type::List(&Type::Integer(0, u32::MAX as u64));

const KEY: &str = "input_shapes";

/// The shapes as they were written.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Shapes {
    Named(BTreeMap<String, Vec<u64>>),
    InOrder(Vec<Vec<u64>>),
}

impl Shapes {
    pub fn read(settings: &Settings) -> Self {
        let written = settings.json(KEY).and_then(|json| serde_json::from_value(json).ok());
        written.unwrap_or(Self::InOrder(Vec::new()))
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Named(shapes) => shapes.is_empty(),
            Self::InOrder(shapes) => shapes.is_empty(),
        }
    }

    /// The shape of each input that the model leaves dynamic and these fix. A dimension's name
    /// stands for one length in all inputs, so fixing one input may fix others.
    pub fn resolve(&self, model: &Summary) -> Result<BTreeMap<String, Vec<u64>>, String> {
        let (mut shapes, mut lengths) = (BTreeMap::new(), BTreeMap::new());
        for (input, shape) in self.pair_with(model)? {
            let declared = input.shape.as_deref();
            let fits = |(dimension, length): (&Dimension, &u64)| match dimension {
                Dimension::Fixed(fixed) => fixed == length,
                Dimension::Dynamic(_) => true,
            };
            if declared.is_some_and(|d| d.len() != shape.len() || !d.iter().zip(&shape).all(fits)) {
                let (name, declared) = (&input.name, input.shape_text());
                return Err(format!(
                    "the input `{name}` has the shape {declared}, so it cannot be {shape:?}"
                ));
            }
            for (dimension, &length) in declared.unwrap_or_default().iter().zip(&shape) {
                if let Dimension::Dynamic(name) = dimension
                    && !name.is_empty()
                    && let Some(other) =
                        lengths.insert(name, length).filter(|&other| other != length)
                {
                    return Err(format!(
                        "the dimension `{name}` cannot be both {other} and {length}"
                    ));
                }
            }
            shapes.insert(input.name.clone(), shape);
        }
        for input in &model.inputs {
            let length = |dimension: &Dimension| match dimension {
                Dimension::Fixed(length) => Some(*length),
                Dimension::Dynamic(name) => lengths.get(name).copied(),
            };
            if input.fixed_shape().is_some() {
                shapes.remove(&input.name);
            } else if let Some(shape) =
                input.shape.as_ref().and_then(|s| s.iter().map(length).collect())
            {
                shapes.insert(input.name.clone(), shape);
            }
        }
        Ok(shapes)
    }

    fn pair_with<'a>(&self, model: &'a Summary) -> Result<Vec<(&'a Value, Vec<u64>)>, String> {
        let inputs = &model.inputs;
        match self {
            Self::Named(shapes) => {
                let pair = |(name, shape): (&String, &Vec<u64>)| {
                    let input = inputs.iter().find(|input| input.name == *name);
                    let missing =
                        || format!("the model has no input `{name}`; it has {}", listed(inputs));
                    Ok((input.ok_or_else(missing)?, shape.clone()))
                };
                shapes.iter().map(pair).collect()
            }
            // `[1, 3, 8, 8]` arrives as four lists of one.
            Self::InOrder(shapes)
                if inputs.len() == 1 && shapes.len() > 1 && shapes.iter().all(|s| s.len() == 1) =>
            {
                Ok(vec![(&inputs[0], shapes.concat())])
            }
            Self::InOrder(shapes) if shapes.is_empty() || shapes.len() == inputs.len() => {
                Ok(inputs.iter().zip(shapes.iter().cloned()).collect())
            }
            Self::InOrder(shapes) => Err(format!(
                "`{KEY}` has {} shapes, and the model's inputs are {}",
                shapes.len(),
                listed(inputs)
            )),
        }
    }
}

/// Refuses a model that has dynamic inputs besides those that are `fixed`.
pub fn require_static(
    settings: &Settings,
    model: &Summary,
    fixed: &BTreeMap<String, Vec<u64>>,
) -> Result<(), Problem> {
    let is_open = |input: &&Value| {
        input.element != 0 && input.fixed_shape().is_none() && !fixed.contains_key(&input.name)
    };
    let open: Vec<_> = model.inputs.iter().filter(is_open).cloned().collect();
    let Some(first) = open.first() else { return Ok(()) };
    let key = if settings.has(KEY) { KEY } else { "model" };
    let message =
        format!("these inputs have dynamic shapes, which C cannot have: {}", listed(&open));
    let example = format!("{KEY} = {{ {:?} = {} }}", first.name, first.shape_text());
    Err(settings.problem(key, message).help(format_args!("give them numbers in `{example}`")))
}

fn listed(inputs: &[Value]) -> String {
    let each = inputs.iter().map(|input| format!("`{}` {}", input.name, input.shape_text()));
    each.collect::<Vec<_>>().join(", ")
}
