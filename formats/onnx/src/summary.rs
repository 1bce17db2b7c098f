//! What an ONNX file says about itself. Field numbers are those of `onnx.proto`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::wire::Field::{Bytes, Number};
use crate::wire::Message;

/// Protobuf's limit, beyond which weights must be external.
const MAX_SIZE: u64 = 1 << 31;

/// What exporters write for a length that they do not know. Two of them need not be equal.
const UNKNOWN: [&str; 4] = ["?", "-1", "None", "unk"];

/// The interface of a model, and the files that it needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The version of the standard operators; 0 if it uses none.
    pub opset: u64,
    /// The inputs that a caller gives: those without an initializer.
    pub inputs: Vec<Value>,
    /// The outputs.
    pub outputs: Vec<Value>,
    /// The names of all that the nodes of the main graph give, in order.
    pub tensors: Vec<String>,
    /// The operators that its nodes use, also in branches and functions.
    pub operators: BTreeSet<String>,
    /// Each external data file, as the model names it, with the least size that it can have.
    pub data_files: BTreeMap<String, u64>,
}

/// An input or an output of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Value {
    /// The value's name.
    pub name: String,
    /// A `TensorProto.DataType`, such as 1 for f32 and 7 for i64; 0 if it is no tensor.
    pub element: u64,
    /// The value's shape, unless not even the rank is known.
    pub shape: Option<Vec<Dimension>>,
}

/// One axis of a [`Value`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dimension {
    /// This length.
    Fixed(u64),
    /// Any length. The name may be empty.
    Dynamic(String),
}

impl Value {
    /// The value's shape, if no dimension is dynamic.
    pub fn fixed_shape(&self) -> Option<Vec<u64>> {
        let fixed = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => Some(*length),
            Dimension::Dynamic(_) => None,
        };
        self.shape.as_ref()?.iter().map(fixed).collect()
    }

    /// The value's shape for people, such as `[batch, 3, 224, 224]`.
    pub fn shape_text(&self) -> String {
        let Some(shape) = &self.shape else { return "unknown".to_owned() };
        let words = shape.iter().map(|dimension| match dimension {
            Dimension::Fixed(length) => length.to_string(),
            Dimension::Dynamic(name) if name.is_empty() => "?".to_owned(),
            Dimension::Dynamic(name) => name.clone(),
        });
        format!("[{}]", words.collect::<Vec<_>>().join(", "))
    }
}

impl Summary {
    /// Reads a whole file. An error is a clause about it, such as "it is cut short".
    pub fn read(file: &[u8]) -> Result<Self> {
        check_start(file, file.len() as u64)?;
        let mut summary = Self::default();
        let mut has_graph = false;
        let mut has_opset = false;
        let mut model = Message::new(file);
        while let Some(field) = model.next()? {
            match field {
                (7, Bytes(graph)) => {
                    (summary.inputs, summary.outputs) = summary.graph(graph)?;
                    summary.each(graph, 1, Self::results)?;
                    has_graph = true;
                }
                (8, Bytes(opset)) => {
                    if matches!(text_field(opset, 1)?.as_str(), "" | "ai.onnx") {
                        summary.opset = number_field(opset, 2)?.unwrap_or_default();
                    }
                    has_opset = true;
                }
                (25, Bytes(function)) => summary.each(function, 7, Self::node)?,
                _ => {}
            }
        }
        ensure!(has_graph, "it is cut short or damaged: it holds no graph");
        ensure!(has_opset, "it is cut short or damaged: it names no opset");
        Ok(summary)
    }

    /// Gives the graph's inputs and outputs.
    fn graph(&mut self, mut graph: Message<'_>) -> Result<(Vec<Value>, Vec<Value>)> {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        let mut initialized = BTreeSet::new();
        while let Some(field) = graph.next()? {
            match field {
                (1, Bytes(node)) => self.node(node)?,
                (5, Bytes(tensor)) => {
                    self.tensor(tensor)?;
                    initialized.insert(text_field(tensor, 8)?);
                }
                (11, Bytes(input)) => inputs.push(value(input)?),
                (12, Bytes(output)) => outputs.push(value(output)?),
                (15, Bytes(sparse)) => self.sparse_tensor(sparse)?,
                _ => {}
            }
        }
        inputs.retain(|input| !initialized.contains(&input.name));
        Ok((inputs, outputs))
    }

    /// Notes the names of a node's outputs.
    fn results(&mut self, node: Message<'_>) -> Result<()> {
        self.each(node, 2, |summary, name| {
            summary.tensors.extend(Some(name.text()).filter(|name| !name.is_empty()));
            Ok(())
        })
    }

    /// Visits the tensors and graphs in a node's attributes.
    fn node(&mut self, node: Message<'_>) -> Result<()> {
        self.operators.insert(text_field(node, 4)?);
        self.each(node, 5, |summary, mut attribute| {
            while let Some(field) = attribute.next()? {
                match field {
                    (5 | 10, Bytes(tensor)) => summary.tensor(tensor)?,
                    (6 | 11, Bytes(graph)) => drop(summary.graph(graph)?),
                    (22 | 23, Bytes(sparse)) => summary.sparse_tensor(sparse)?,
                    _ => {}
                }
            }
            Ok(())
        })
    }

    fn sparse_tensor(&mut self, sparse: Message<'_>) -> Result<()> {
        self.each(sparse, 1, Self::tensor)?;
        self.each(sparse, 2, Self::tensor)
    }

    /// Checks a tensor's length, and notes its data file if it has one.
    fn tensor(&mut self, mut tensor: Message<'_>) -> Result<()> {
        let mut name = String::new();
        let mut shape = Vec::new();
        let mut element = 0;
        let mut raw = None;
        let mut place = BTreeMap::new();
        let mut external = false;
        while let Some(field) = tensor.next()? {
            match field {
                (1, Number(length)) => shape.push(length),
                (1, Bytes(lengths)) => shape.extend(lengths.numbers()?),
                (2, Number(number)) => element = number,
                (8, Bytes(text)) => name = text.text(),
                (9, Bytes(data)) => raw = Some(data.bytes().len() as u64),
                (13, Bytes(pair)) => drop(place.insert(text_field(pair, 1)?, text_field(pair, 2)?)),
                (14, Number(location)) => external = location == 1,
                _ => {}
            }
        }
        let size =
            element_size(element).map(|one| shape.into_iter().fold(one, u64::saturating_mul));
        let stated = |key: &str| {
            let number = place.get(key).map(|text| text.parse::<u64>()).transpose();
            number.with_context(|| format!("it is damaged: the {key} of `{name}` is no number"))
        };
        let length = if external { stated("length")? } else { raw };
        if let Some((length, size)) = length.zip(size).filter(|(length, size)| length != size) {
            bail!("it is damaged: `{name}` has {length} bytes, and its shape calls for {size}");
        }
        if external {
            let location = place.get("location").cloned().unwrap_or_default();
            let end = stated("offset")?.unwrap_or(0).saturating_add(length.or(size).unwrap_or(0));
            let least = self.data_files.entry(location).or_default();
            *least = end.max(*least);
        }
        Ok(())
    }

    /// Calls `visit` for each field of `message` that has this `number`.
    fn each(
        &mut self,
        mut message: Message<'_>,
        number: u64,
        visit: fn(&mut Self, Message<'_>) -> Result<()>,
    ) -> Result<()> {
        while let Some(field) = message.next()? {
            match field {
                (found, Bytes(inner)) if found == number => visit(self, inner)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// Refuses a file of `size` bytes that cannot be a model, given only its first bytes.
pub fn check_start(start: &[u8], size: u64) -> Result<()> {
    const OTHERS: &[(&[u8], &str)] = &[
        (b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` gets the model"),
        (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"),
        (b"<", "a web page or other text"),
        (b"{", "JSON or other text"),
    ];
    ensure!(!start.is_empty(), "it is empty");
    ensure!(size < MAX_SIZE, "it is over 2 GB, which no ONNX file can be");
    match OTHERS.iter().find(|(sign, _)| start.starts_with(sign)) {
        Some((_, what)) => bail!("it is {what}"),
        // Every writer puts the fields in order, and the first is the format's version.
        None if start[0] != 0x08 => {
            bail!("it is damaged or another kind of file: it starts wrongly")
        }
        None => Ok(()),
    }
}

/// Bytes per element, for the types that take whole bytes.
fn element_size(element: u64) -> Option<u64> {
    match element {
        2 | 3 | 9 | 17..=20 => Some(1),
        4 | 5 | 10 | 16 => Some(2),
        1 | 6 | 12 => Some(4),
        7 | 11 | 13 | 14 => Some(8),
        _ => None,
    }
}

fn value(info: Message<'_>) -> Result<Value> {
    let mut value = Value { name: text_field(info, 1)?, ..Value::default() };
    let Some(kind) = bytes_field(info, 2)? else { return Ok(value) };
    let Some(tensor) = bytes_field(kind, 1)? else { return Ok(value) };
    value.element = number_field(tensor, 1)?.unwrap_or_default();
    let Some(mut shape) = bytes_field(tensor, 2)? else { return Ok(value) };
    let dimensions = value.shape.insert(Vec::new());
    while let Some(field) = shape.next()? {
        let (1, Bytes(axis)) = field else { continue };
        // Some exporters write -1 for "any".
        dimensions.push(match number_field(axis, 1)?.filter(|&n| i64::try_from(n).is_ok()) {
            Some(length) => Dimension::Fixed(length),
            None => {
                let name = Some(text_field(axis, 2)?).filter(|name| !UNKNOWN.contains(&&**name));
                Dimension::Dynamic(name.unwrap_or_default())
            }
        });
    }
    Ok(value)
}

fn bytes_field(mut message: Message<'_>, number: u64) -> Result<Option<Message<'_>>> {
    let mut last = None;
    while let Some(field) = message.next()? {
        match field {
            (found, Bytes(bytes)) if found == number => last = Some(bytes),
            _ => {}
        }
    }
    Ok(last)
}

fn number_field(mut message: Message<'_>, number: u64) -> Result<Option<u64>> {
    let mut last = None;
    while let Some(field) = message.next()? {
        match field {
            (found, Number(value)) if found == number => last = Some(value),
            _ => {}
        }
    }
    Ok(last)
}

fn text_field(message: Message<'_>, number: u64) -> Result<String> {
    Ok(bytes_field(message, number)?.map(|bytes| bytes.text()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        [vec![number << 3 | 2, body.len() as u8 | 0x80, (body.len() >> 7) as u8], body].concat()
    }

    /// The input `x: f32[n, 3]`, and six floats at byte 8 of `location`.
    fn model(location: &str) -> Vec<u8> {
        let pair = |key: &str, value: &str| {
            field(13, &[&field(1, &[key.as_bytes()]), &field(2, &[value.as_bytes()])])
        };
        let name = field(8, &[b"w"]);
        let place = [pair("location", location), pair("offset", "8")];
        let weight = field(5, &[&[8, 2, 8, 3, 16, 1], &name, &place.concat(), &[14 << 3, 1]]);
        let shape = field(2, &[&field(1, &[&field(2, &[b"n"])]), &field(1, &[&[8, 3]])]);
        let input = field(11, &[&field(1, &[b"x"]), &field(2, &[&field(1, &[&[8, 1], &shape])])]);
        [vec![8, 9], field(7, &[&weight, &input]), field(8, &[&[16, 17]])].concat()
    }

    fn error(file: &[u8]) -> String {
        format!("{:#}", Summary::read(file).expect_err("it is no model"))
    }

    #[test]
    fn inputs_and_data_files_are_found() -> Result<()> {
        let summary = Summary::read(&model("w.bin"))?;
        assert_eq!((summary.opset, summary.inputs[0].shape_text()), (17, "[n, 3]".to_owned()));
        assert_eq!(summary.data_files, [("w.bin".to_owned(), 32)].into());
        Ok(())
    }

    #[test]
    fn a_cut_at_any_byte_is_named() {
        let file = model("w.bin");
        (1..file.len()).for_each(|end| assert!(error(&file[..end]).contains("cut short"), "{end}"));
    }

    #[test]
    fn graphs_nested_without_end_are_refused() {
        let branch = |graph: Vec<u8>, _| field(1, &[&field(5, &[&field(6, &[&graph])])]);
        let graph = (0..1000).fold(Vec::new(), branch);
        assert!(error(&[vec![8, 9], field(7, &[&graph])].concat()).contains("nest more than"));
    }

    /// `MLKILN_FUZZ_CASES` makes the run longer.
    #[test]
    fn random_damage_is_refused_or_read_but_never_panics() {
        let cases = std::env::var("MLKILN_FUZZ_CASES").map_or(5000, |cases| cases.parse().unwrap());
        let mut random = fastrand::Rng::with_seed(8);
        let sample = model("w.bin");
        let damaged = |_: &usize| {
            let mut file = sample.clone();
            for _ in 0..random.u8(1..4) {
                let at = random.usize(..file.len() - 10);
                let from = random.usize(..sample.len() - 10);
                match random.u8(..5) {
                    0 => file[at..at + 9].fill(0xff),
                    1 => file[at..at + 10].copy_from_slice(&sample[from..from + 10]),
                    2 => drop(file.remove(at)),
                    _ => file[at] = random.u8(..),
                }
            }
            Summary::read(&file).is_err()
        };
        assert!((cases / 2..cases).contains(&(0..cases).filter(damaged).count()));
    }
}
