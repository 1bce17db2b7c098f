//! The shapes that a model's inputs are compiled for, and the tensors that it can give.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_import::{InputShapes, Shape, describe_inputs};
use mlkiln_onnx::{Dimension, Summary, Value};
use mlkiln_plan::nearest;

/// How many of the model's tensors a message lists.
const SHOWN: usize = 40;

/// The shape of each input. `batch` replaces the first dimension of each.
pub fn input_shapes(
    shapes: &InputShapes,
    model: &Summary,
    batch: Option<u64>,
) -> Result<Vec<Shape>> {
    let mut resolved = Vec::new();
    for (input, written) in model.inputs.iter().zip(shapes.of_each(&model.inputs)?) {
        let mut shape = written.map_or_else(|| own_shape(input), Ok)?;
        let has_its_rank = input.shape.as_ref().is_none_or(|own| own.len().max(1) == shape.len());
        ensure!(
            has_its_rank && !shape.contains(&0),
            "the shape {shape:?} does not fit {}",
            describe_inputs([input])
        );
        if let Some((first, batch)) = shape.first_mut().zip(batch) {
            *first = batch;
        }
        resolved.push(shape);
    }
    Ok(resolved)
}

/// Refuses a name in `output_names` that no node of the model gives.
pub fn ensure_outputs_exist(names: &[String], model: &Summary) -> Result<()> {
    let outputs = || model.outputs.iter().map(|output| output.name.as_str());
    let tensors = || model.tensors.iter().map(String::as_str);
    let names = names.iter().flat_map(|name| name.split(','));
    let Some(wrong) =
        names.into_iter().find(|name| !tensors().chain(outputs()).any(|known| known == *name))
    else {
        return Ok(());
    };
    let near = nearest(wrong, tensors()).map(|near| format!("did you mean `{near}`? "));
    let inner: Vec<_> = tensors().filter(|name| !outputs().any(|output| output == *name)).collect();
    let last = &inner[inner.len().saturating_sub(SHOWN)..];
    let before = match last {
        [] => String::new(),
        _ if last.len() < inner.len() => {
            format!(", and the last tensors before them `{}`", last.join("`, `"))
        }
        _ => format!(", and its other tensors `{}`", last.join("`, `")),
    };
    bail!(
        "the model has no tensor `{wrong}`; {}its outputs are `{}`{before}",
        near.unwrap_or_default(),
        outputs().collect::<Vec<_>>().join("`, `")
    )
}

/// The shape in the file. A dynamic batch is 1, and the compiler takes a scalar as one element.
fn own_shape(input: &Value) -> Result<Shape> {
    let length = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(length) if *length > 0 => Some(*length),
        _ => (axis == 0).then_some(1),
    };
    let shape = input.shape.as_ref().and_then(|own| own.iter().enumerate().map(length).collect());
    let shape: Shape = shape.with_context(|| {
        format!(
            "the input {} has no fixed shape; give one in `input_shapes`",
            describe_inputs([input])
        )
    })?;
    Ok(if shape.is_empty() { vec![1] } else { shape })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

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
            InputShapes::ByName(BTreeMap::new()),
            InputShapes::ByName([("x".into(), vec![1, 3, 8])].into()),
            InputShapes::InOrder(vec![vec![1, 3, 8]]),
            InputShapes::InOrder(vec![vec![1], vec![3], vec![8]]),
        ];
        for written in spellings {
            assert_eq!(input_shapes(&written, &model, None).unwrap(), [[1, 3, 8]]);
            assert_eq!(input_shapes(&written, &model, Some(4)).unwrap(), [[4, 3, 8]]);
        }
    }

    #[test]
    fn a_shape_that_is_missing_or_does_not_fit_is_refused_with_the_models_own() {
        let model = model(Dimension::Dynamic("h".into()));
        let wrong = [
            InputShapes::ByName(BTreeMap::new()),
            InputShapes::ByName([("y".into(), vec![1, 3, 8])].into()),
            InputShapes::InOrder(vec![vec![1, 3]]),
            InputShapes::InOrder(vec![vec![1, 3, 0]]),
            InputShapes::InOrder(vec![vec![1, 3, 8]; 2]),
        ];
        for written in wrong {
            let error = input_shapes(&written, &model, None).unwrap_err().to_string();
            assert!(error.contains("`x` [n, 3, h]"), "{error}");
        }
    }
}
