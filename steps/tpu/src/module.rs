//! The little that this crate must know of a module in the `top` dialect: its name, its weights and
//! what they are operands of. It reads MLIR as it is printed, one operation a line.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::dtype::DType;
use crate::paths::file;

/// The fewest elements of a probed weight. Fewer might match by chance, and the compiler turns
/// single ones into immediates.
const FEWEST_PROBED_ELEMENTS: usize = 16;

/// A limit on the bytes of one weight, so that no sum or product of sizes overflows.
const MAX_WEIGHT_SIZE: usize = 1 << 48;

/// One `top.Weight` of a module, without its values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DeclaredWeight {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// The operations that take it, and as which operand.
    pub uses: Vec<(String, usize)>,
}

impl DeclaredWeight {
    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The weight's rows and columns, with all dimensions but the last taken together.
    pub fn matrix(&self) -> (usize, usize) {
        let columns = self.shape.last().map_or(1, |&last| last.max(1));
        (self.count() / columns, columns)
    }

    /// Whether it is the matrix of a linear layer, which the `w4` and `w8` modes quantise.
    pub fn is_linear(&self) -> bool {
        let linear =
            |(operation, position): &(String, usize)| operation == "top.MatMul" && *position == 1;
        self.dtype == DType::F32 && self.uses.iter().any(linear)
    }

    /// Whether it holds the scales or the zeros of a matrix that is quantised already.
    pub fn is_group_parameter(&self) -> bool {
        self.uses.iter().any(|(operation, position)| {
            matches!((operation.as_str(), position), ("top.A16MatMul", 2..=3) | ("top.Mlp", 8..=13))
        })
    }

    /// Whether it is only ever computed with. Anything else, such as a shape, an index or an
    /// operand that is folded away when it is all ones, may decide what the compiler does.
    pub fn is_only_data(&self) -> bool {
        !self.uses.is_empty()
            && self.uses.iter().all(|(operation, position)| {
                matches!(
                    (operation.as_str(), position),
                    ("top.MatMul", 0..=2)
                        | ("top.A16MatMul", 1..=4)
                        | ("top.Mlp", 1..=6 | 8..=13)
                        | ("top.RMSNorm", 1)
                        | ("top.LayerNorm", 1..=2)
                        | ("top.Gather", 0)
                )
            })
    }

    /// Whether a template is compiled with a probe in place of this weight. If not, it is compiled
    /// with the real values, which are then part of its key.
    pub fn is_probed(&self) -> bool {
        self.is_only_data() && self.count() >= FEWEST_PROBED_ELEMENTS
    }
}

/// A module's text, reading its weights from [`file::TOP_WEIGHTS`].
#[derive(Clone, Debug)]
pub(crate) struct Module {
    pub text: String,
    /// The name after `module @`, which becomes the name of the net.
    pub name: String,
    /// The module's `top.Weight`s, sorted by name.
    pub weights: Vec<DeclaredWeight>,
}

impl Module {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut text = String::from_utf8(bytes.to_vec()).context("the MLIR is not text")?;
        let weight_file = after(&text, "module.weight_file = \"", |c| c != '"');
        text.replace_range(
            weight_file.context("the MLIR names no weight file")?,
            file::TOP_WEIGHTS,
        );
        let name = text[name_range(&text)?].to_owned();
        let weights = declared_weights(&text)?;
        Ok(Self { text, name, weights })
    }

    /// Whether its weights belong to more than one layer, as a vision tower's do.
    pub fn has_several_layers(&self) -> bool {
        let mut layers = self.weights.iter().filter_map(|weight| Renumbering::within(&weight.name));
        layers.next().is_some_and(|first| layers.any(|other| other != first))
    }

    /// The same module for layer 0, and what was replaced to get there.
    ///
    /// Names are otherwise kept, because the compiler orders the weights by them. A module whose
    /// names mention several layers, such as a vision tower, stays as it is.
    pub fn for_first_layer(&self) -> Result<(Self, Option<Renumbering>)> {
        let mut text = self.text.clone();
        let mut name = self.name.clone();
        name.truncate(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        if name != self.name {
            text.replace_range(name_range(&text)?, &(name + "0"));
        }
        let renumbering = self.weights.iter().find_map(|weight| Renumbering::within(&weight.name));
        let renumbering = renumbering.filter(|found| found.is_the_only_layer_in(&text));
        if let Some(found) = &renumbering {
            text = text.replace(&found.real, &found.first);
        }
        Ok((Self::parse(text.as_bytes())?, renumbering))
    }
}

/// The prefix of a layer's names, such as `model.layers.7.`, and that of layer 0.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(crate) struct Renumbering {
    pub real: String,
    pub first: String,
}

impl Renumbering {
    /// The renumbering of the first layer number in a weight's `name`, if that has one.
    pub fn within(name: &str) -> Option<Self> {
        let mut stem = String::new();
        for part in name.split_inclusive('.') {
            let number = part.strip_suffix('.').is_some_and(|part| part.parse::<u32>().is_ok());
            if number && !stem.is_empty() {
                return Some(Self { real: format!("{stem}{part}"), first: stem + "0." });
            }
            stem += part;
        }
        None
    }

    fn is_the_only_layer_in(&self, text: &str) -> bool {
        let stem = &self.first[..self.first.len() - "0.".len()];
        text.matches(stem).count() == text.matches(&self.real).count()
    }
}

fn name_range(text: &str) -> Result<Range<usize>> {
    let quoted = after(text, "module @\"", |c| c != '"');
    let bare = || after(text, "module @", |c| !c.is_whitespace());
    quoted.or_else(bare).context("the MLIR has no named module")
}

/// Where the characters that follow the first `marker` lie, for as long as `belongs` holds.
fn after(text: &str, marker: &str, belongs: impl Fn(char) -> bool) -> Option<Range<usize>> {
    let start = text.find(marker)? + marker.len();
    Some(start..start + text[start..].find(|c| !belongs(c))?)
}

/// A shape as MLIR writes it: `2x3`.
pub(crate) fn dimensions_text(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

/// The name of the weight that each value such as `%3` stands for, in a module of one function.
pub(crate) fn weight_values(text: &str) -> Result<HashMap<&str, String>> {
    Ok(read_weights(text)?.1)
}

fn declared_weights(text: &str) -> Result<Vec<DeclaredWeight>> {
    Ok(read_weights(text)?.0)
}

/// What each alias such as `#loc4` stands for.
pub(crate) fn location_aliases(text: &str) -> HashMap<&str, &str> {
    let definitions = text.lines().filter(|line| line.starts_with("#loc"));
    definitions.filter_map(|line| line.split_once(" = loc(")).collect()
}

fn read_weights(text: &str) -> Result<(Vec<DeclaredWeight>, HashMap<&str, String>)> {
    let aliases = location_aliases(text);
    let mut weights: BTreeMap<String, DeclaredWeight> = BTreeMap::new();
    let mut names: HashMap<&str, String> = HashMap::new();
    for line in text.lines().map(str::trim) {
        if let Some(returned) = line.strip_prefix("return ") {
            let values = returned.split_once(" :").map_or(returned, |(values, _)| values);
            note_uses(&mut weights, &names, "return", values);
        }
        let Some((result, rest)) = line.split_once(" = \"").filter(|_| line.starts_with('%'))
        else {
            continue;
        };
        let Some((operation, rest)) = rest.split_once("\"(") else { continue };
        if operation != "top.Weight" {
            let operands = rest.split_once(')').map_or(rest, |(operands, _)| operands);
            note_uses(&mut weights, &names, operation, operands);
        } else if !rest.contains("inline_bytes = ") {
            let weight =
                declaration(rest, &aliases).with_context(|| format!("cannot read `{line}`"))?;
            names.insert(result, weight.name.clone());
            let known = weights.entry(weight.name.clone()).or_insert_with(|| weight.clone());
            let same = (known.count(), known.dtype) == (weight.count(), weight.dtype);
            ensure!(same, "the MLIR declares the weight {} with two sizes", weight.name);
        }
    }
    Ok((weights.into_values().collect(), names))
}

fn note_uses(
    weights: &mut BTreeMap<String, DeclaredWeight>,
    names: &HashMap<&str, String>,
    user: &str,
    operands: &str,
) {
    for (position, operand) in operands.split(',').enumerate() {
        if let Some(weight) = names.get(operand.trim()).and_then(|name| weights.get_mut(name)) {
            weight.uses.push((user.to_owned(), position));
        }
    }
}

/// Reads the end of a weight's line: `-> tensor<2x3xf32> loc(#loc4)`.
pub(crate) fn declaration(rest: &str, aliases: &HashMap<&str, &str>) -> Result<DeclaredWeight> {
    let (_, rest) = rest.split_once(": () -> tensor<").context("it has no tensor type")?;
    let (kind, location) = rest.split_once("> loc(").context("it has no location")?;
    let mut parts: Vec<_> = kind.split('x').collect();
    let dtype = DType::from_mlir(parts.pop().unwrap_or_default())?;
    let shape: Vec<usize> = parts.iter().map(|part| part.parse()).collect::<Result<_, _>>()?;
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &length| bytes.checked_mul(length));
    ensure!(bytes.is_some_and(|bytes| bytes < MAX_WEIGHT_SIZE), "it is too large");
    let location = aliases.get(location.trim_end_matches(')')).unwrap_or(&location);
    let quoted = location.strip_prefix('"').and_then(|name| name.strip_suffix("\")"));
    let name = unescape(quoted.context("its location is not a name")?)?;
    Ok(DeclaredWeight { name, shape, dtype, uses: Vec::new() })
}

/// Undoes MLIR's escapes: `\\`, `\"` and two hexadecimal digits.
fn unescape(text: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    loop {
        let (byte, length) = match rest {
            [] => return Ok(String::from_utf8(bytes)?),
            [b'\\', escaped @ (b'\\' | b'"'), ..] => (*escaped, 2),
            [b'\\', high, low, ..] => (hex::decode([*high, *low])?[0], 3),
            [b'\\', ..] => bail!("its name ends inside an escape"),
            [byte, ..] => (*byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(layer: u32, other: &str) -> Module {
        let text = format!(
            r#"module @block_{layer} attributes {{module.weight_file = "../block_{layer}.npz"}} {{
    %1 = "top.Weight"() : () -> tensor<4x8xf32> loc(#loc1)
    %2 = "top.Weight"() {{path = "p"}} : () -> tensor<8xui8> loc("{other}")
    %3 = "top.MatMul"(%0, %1, %2) {{a = 1}} : (tensor<4xf32>) -> tensor<8xf32> loc(#loc2)
}}
#loc1 = loc("model.layers.{layer}.experts.7.weight")
#loc2 = loc("model.layers.{layer}.mlp")
"#
        );
        Module::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn weights_are_found_with_their_types_and_uses() {
        let weights = block(3, r"caf\C3\A9").weights;
        let found =
            |index: usize| (&*weights[index].name, &*weights[index].shape, weights[index].dtype);
        assert_eq!(found(0), ("café", &[8][..], DType::U8));
        assert_eq!(found(1), ("model.layers.3.experts.7.weight", &[4, 8][..], DType::F32));
        assert_eq!(weights[1].uses, [("top.MatMul".to_owned(), 1)]);
    }

    #[test]
    fn blocks_of_one_shape_have_one_text() {
        let first = |layer| block(layer, "rotary").for_first_layer().unwrap().0.text;
        assert_eq!(first(7), block(0, "rotary").text);
        assert_eq!(first(12), first(0));
    }

    #[test]
    fn mutated_text_never_panics() {
        let whole = block(3, r"caf\C3\A9").text.into_bytes();
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..5000 {
            let mut text = whole.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..text.len() - 8);
                let from = random.usize(..text.len() - 8);
                let other = text[from..from + random.usize(..8)].to_vec();
                text.splice(at..at + random.usize(..8), other);
            }
            refused += usize::from(
                Module::parse(&text).and_then(|module| module.for_first_layer()).is_err(),
            );
        }
        assert!((100..4900).contains(&refused), "{refused} were refused");
    }

    #[test]
    fn a_weight_of_absurd_size_is_refused() {
        let text = block(0, "a").text.replace("4x8xf32", "4000000000x8000000000xf32");
        assert!(format!("{:#}", Module::parse(text.as_bytes()).unwrap_err()).contains("too large"));
    }

    #[test]
    fn a_module_with_two_layers_keeps_its_names() {
        let (module, renumbering) = block(7, "model.layers.12.norm").for_first_layer().unwrap();
        assert!(renumbering.is_none() && module.text.contains("model.layers.7.mlp"));
    }
}
