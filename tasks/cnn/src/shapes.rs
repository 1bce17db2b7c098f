//! The shapes that a model's inputs are compiled for.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_onnx::{Dimension, Summary, Value};
use mlkiln_plan::Settings;

type Shape = Vec<u64>;

/// What `input_shapes` says.
#[derive(Clone, Debug)]
pub enum Written {
    InOrder(Vec<Shape>),
    /// The inputs that are not named keep their own.
    ByName(BTreeMap<String, Shape>),
}

impl Written {
    pub fn read(settings: &Settings) -> Result<Self> {
        Ok(match settings.json("input_shapes") {
            None => Self::ByName(BTreeMap::new()),
            Some(list) if list.is_array() => Self::InOrder(serde_json::from_value(list)?),
            Some(table) => Self::ByName(serde_json::from_value(table)?),
        })
    }

    /// The shapes as `--input_shapes` takes them. `batch` replaces the first dimension of each.
    pub fn resolve(&self, summary: &Summary, batch: Option<u64>) -> Result<String> {
        let inputs = &summary.inputs;
        let mut shapes = match self {
            // `[1, 3, 224, 224]` has been read as four shapes of one dimension.
            Self::InOrder(shapes) if inputs.len() == 1 && shapes.iter().all(|s| s.len() == 1) => {
                vec![shapes.concat()]
            }
            Self::InOrder(shapes) => {
                ensure!(
                    shapes.len() == inputs.len(),
                    "`input_shapes` has {} shapes, but the model's inputs are {}",
                    shapes.len(),
                    listed(inputs)
                );
                shapes.clone()
            }
            Self::ByName(shapes) => {
                let is_unknown = |name: &&String| inputs.iter().all(|input| input.name != **name);
                if let Some(name) = shapes.keys().find(is_unknown) {
                    bail!("the model has no input `{name}`; it has {}", listed(inputs));
                }
                let shape = |input: &Value| match shapes.get(&input.name) {
                    Some(shape) => Ok(shape.clone()),
                    None => own_shape(input),
                };
                inputs.iter().map(shape).collect::<Result<_>>()?
            }
        };
        for (input, shape) in inputs.iter().zip(&mut shapes) {
            let fits = input.shape.as_ref().is_none_or(|own| own.len().max(1) == shape.len());
            ensure!(fits, "the shape {shape:?} does not fit {}", listed([input]));
            if let Some((first, batch)) = shape.first_mut().zip(batch) {
                *first = batch;
            }
        }
        Ok(serde_json::to_string(&shapes)?)
    }
}

/// The shape in the file. A dynamic batch is 1, and the compiler takes a scalar as one element.
fn own_shape(input: &Value) -> Result<Shape> {
    let length = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(length) if *length > 0 => Some(*length),
        _ => (axis == 0).then_some(1),
    };
    let shape = input.shape.as_ref().and_then(|own| own.iter().enumerate().map(length).collect());
    let shape: Shape = shape.with_context(|| {
        format!("the input {} has no fixed shape; give one in `input_shapes`", listed([input]))
    })?;
    Ok(if shape.is_empty() { vec![1] } else { shape })
}

fn listed<'a>(inputs: impl IntoIterator<Item = &'a Value>) -> String {
    let describe = |input: &Value| format!("`{}` {}", input.name, input.shape_text());
    inputs.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(height: Dimension) -> Summary {
        let shape = vec![Dimension::Dynamic("n".into()), Dimension::Fixed(3), height];
        let input = Value { name: "x".into(), element: 1, shape: Some(shape) };
        Summary { inputs: vec![input], ..Summary::default() }
    }

    #[test]
    fn every_spelling_of_a_shape_gives_the_same_key() {
        let model = model(Dimension::Fixed(8));
        let spellings = [
            Written::ByName(BTreeMap::new()),
            Written::ByName([("x".into(), vec![1, 3, 8])].into()),
            Written::InOrder(vec![vec![1, 3, 8]]),
            Written::InOrder(vec![vec![1], vec![3], vec![8]]),
        ];
        for written in spellings {
            assert_eq!(written.resolve(&model, None).unwrap(), "[[1,3,8]]");
            assert_eq!(written.resolve(&model, Some(4)).unwrap(), "[[4,3,8]]");
        }
    }

    #[test]
    fn a_shape_that_is_missing_or_does_not_fit_is_refused_with_the_models_own() {
        let model = model(Dimension::Dynamic("h".into()));
        let wrong = [
            Written::ByName(BTreeMap::new()),
            Written::ByName([("y".into(), vec![1, 3, 8])].into()),
            Written::InOrder(vec![vec![1, 3]]),
            Written::InOrder(vec![vec![1, 3, 8]; 2]),
        ];
        for written in wrong {
            let error = written.resolve(&model, None).unwrap_err().to_string();
            assert!(error.contains("`x` [n, 3, h]"), "{error}");
        }
    }
}
