//! Gives weights of a module other shapes, in its text. No other type changes with them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use crate::module::{dimensions_text, weight_values};

/// `text` with the weights of these names in these shapes, where they are declared and where used.
pub(super) fn reshape(text: &str, shapes: &HashMap<&str, [usize; 2]>) -> Result<String> {
    let shaped = |(value, name): (_, String)| Some((value, *shapes.get(name.as_str())?));
    let by_value: HashMap<_, _> = weight_values(text)?.into_iter().filter_map(shaped).collect();
    let mut reshaped = String::new();
    for line in text.lines() {
        let edited = reshape_line(line, &by_value);
        reshaped += &edited.with_context(|| format!("cannot read `{line}`"))?;
        reshaped.push('\n');
    }
    Ok(reshaped)
}

/// Edits a line such as `%3 = "top.MatMul"(%1, %2) {…} : (TYPE, TYPE) -> TYPE loc(…)`.
fn reshape_line(line: &str, shapes: &HashMap<&str, [usize; 2]>) -> Result<String> {
    let Some((result, operation)) = line.split_once(" = \"") else { return Ok(line.to_owned()) };
    if let Some(shape) = shapes.get(result.trim()) {
        let (start, kind) = line.split_once(": () -> ").context("it has no type")?;
        return Ok(format!("{start}: () -> {}", with_shape(kind, shape)?));
    }
    let operands = operation.split_once("\"(").and_then(|(_, rest)| rest.split_once(')'));
    let operands = operands.map_or("", |(operands, _)| operands);
    let shapes: Vec<_> = operands.split(',').map(|operand| shapes.get(operand.trim())).collect();
    if shapes.iter().all(Option::is_none) {
        return Ok(line.to_owned());
    }
    let (start, end) = line.split_once(") -> ").context("it has no result")?;
    let (start, kinds) = start.rsplit_once(" : (").context("its operands have no types")?;
    let kinds: Vec<_> = kinds.split(", ").collect();
    ensure!(kinds.len() == shapes.len(), "it has not one type for each operand");
    let edit = |(kind, shape): (&str, Option<_>)| match shape {
        Some(shape) => with_shape(kind, shape),
        None => Ok(kind.to_owned()),
    };
    let kinds = kinds.into_iter().zip(shapes).map(edit).collect::<Result<Vec<_>>>()?;
    Ok(format!("{start} : ({}) -> {end}", kinds.join(", ")))
}

/// Replaces the dimensions of the `tensor<2x3xf32>` that `text` starts with.
fn with_shape(text: &str, shape: &[usize; 2]) -> Result<String> {
    let rest = text.strip_prefix("tensor<").context("a weight is no tensor")?;
    let element = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == 'x');
    Ok(format!("tensor<{}x{element}", dimensions_text(shape)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_changes_where_it_is_declared_and_used_and_its_twin_does_not() {
        let module = |first: &str| {
            format!(
                r#"%1 = "top.Weight"() : () -> tensor<{first}xui8> loc(#loc1)
%10 = "top.Weight"() : () -> tensor<8x4xui8> loc("b")
%2 = "tpu.Op"(%10, %1, %0) {{a = [1, 2] : i64}} : (tensor<8x4xui8>, tensor<{first}xui8>, none) -> tensor<8x4xui8> loc("c")
#loc1 = loc("a")
"#
            )
        };
        let shapes = HashMap::from([("a", [640, 4])]);
        assert_eq!(reshape(&module("8x4"), &shapes).unwrap(), module("640x4"));
        let error = reshape(&module("8x4").replace(", none)", ")"), &shapes).unwrap_err();
        assert!(format!("{error:#}").contains("one type for each operand"), "{error:#}");
    }
}
