//! The layers of a model, as a quantize table names them. The compiler passes over unknown ones in
//! silence.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};

/// How many of the model's layers a message lists.
const SHOWN: usize = 8;

/// How the names of the compiler's formats start.
const FORMAT_STARTS: [&str; 8] = ["F32", "F16", "BF16", "F8", "INT", "UINT", "W4", "W8"];

/// Refuses a `table` that names a layer which `module`, in the `top` dialect, lacks.
pub fn ensure_known(table: &str, module: &str) -> Result<()> {
    ensure_formats(table)?;
    let layers = layers(module);
    let mut unknown = named_in(table).filter(|name| !layers.contains(&*escaped(name)));
    let Some(first) = unknown.next() else { return Ok(()) };
    let others = match unknown.count() {
        0 => String::new(),
        count => format!(", and {count} more such"),
    };
    let shared = |layer: &str| layer.chars().zip(first.chars()).take_while(|(a, b)| a == b).count();
    let mut nearest = Vec::from_iter(layers);
    nearest.sort_by_key(|layer| std::cmp::Reverse(shared(layer)));
    nearest.truncate(SHOWN);
    bail!(
        "`quantize_table` names `{}`, which is no layer of the model{others}\ncorrect or remove \
         the line; a layer is named after its ONNX output and operator, as `{}`",
        first.escape_debug(),
        nearest.join("`, `")
    )
}

/// Refuses a line whose format the compiler would abort on, and a layer with two formats.
fn ensure_formats(table: &str) -> Result<()> {
    let mut formats = HashMap::new();
    for (number, line) in (1..).zip(table.lines()) {
        let mut words = line.split_whitespace();
        let Some(layer) = words.next().filter(|word| !word.starts_with('#')) else { continue };
        let format = words.next().unwrap_or_default().to_uppercase();
        ensure!(
            FORMAT_STARTS.iter().any(|start| format.starts_with(start)),
            "line {number} of `quantize_table` gives `{}` no format that the compiler knows\n\
             write F32, F16, BF16 or INT8 after the layer",
            layer.escape_debug()
        );
        ensure!(
            *formats.entry(layer).or_insert_with(|| format.clone()) == format,
            "line {number} of `quantize_table` gives `{}` a second format\nremove one of its lines",
            layer.escape_debug()
        );
    }
    Ok(())
}

/// The layers that `table` gives a format.
pub fn named_in(table: &str) -> impl Iterator<Item = &str> {
    let first_words = table.lines().filter_map(|line| line.split_whitespace().next());
    first_words.filter(|word| !word.starts_with('#'))
}

/// The layers of `module` that a table can give a format, in order. One with several results has
/// the name of its first.
pub fn computing_layers(module: &str) -> Vec<String> {
    let definitions: HashMap<_, _> =
        module.lines().filter_map(|line| line.split_once(" = loc(")).collect();
    let name_of = |line: &str| {
        let definition = definitions.get(line.rsplit_once(" loc(")?.1.strip_suffix(')')?)?;
        let definition = match definition.strip_prefix("fused[") {
            Some(aliases) => definitions.get(aliases.split([',', ']']).next()?)?,
            None => definition,
        };
        unescaped(definition.strip_prefix('"')?.strip_suffix("\")")?)
    };
    let computes = |line: &&str| {
        let op = line.split_once("\"top.").and_then(|(_, rest)| rest.split('"').next());
        op.is_some_and(|op| !["Weight", "Input", "None", "Yield"].contains(&op))
    };
    let names = module.lines().filter(computes).filter_map(name_of);
    names.filter(|name| named_in(name).eq([name.as_str()])).collect()
}

/// The names of the ops that are no weights. An op ends in `loc(#loc7)`, and a line
/// `#loc7 = loc("NAME")` gives the name.
fn layers(module: &str) -> BTreeSet<&str> {
    let aliases_of = |is_weight: bool| -> BTreeSet<_> {
        let ops = module.lines().filter(|line| line.contains("\"top.Weight\"") == is_weight);
        ops.filter_map(|line| line.rsplit_once(" loc(")?.1.strip_suffix(')')).collect()
    };
    let weights = &aliases_of(true) - &aliases_of(false);
    let definitions = module.lines().filter_map(|line| line.split_once(" = loc(\""));
    let named = definitions.filter(|(alias, _)| !weights.contains(alias));
    named.filter_map(|(_, name)| name.strip_suffix("\")")).collect()
}

/// `name` as MLIR prints it in a string.
fn escaped(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'\\' => "\\\\".to_owned(),
        b' '..=b'~' if byte != b'"' => char::from(byte).to_string(),
        _ => format!("\\{byte:02X}"),
    };
    name.bytes().map(escape).collect()
}

/// The name that MLIR prints as `text`.
fn unescaped(text: &str) -> Option<String> {
    let mut bytes = Vec::new();
    let mut rest = text;
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let (byte, length) = match escape.starts_with('\\') {
            true => (b'\\', 1),
            false => (u8::from_str_radix(escape.get(..2)?, 16).ok()?, 2),
        };
        bytes.push(byte);
        rest = &escape[length..];
    }
    bytes.extend(rest.bytes());
    String::from_utf8(bytes).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODULE: &str = r#"%1 = "top.Weight"() : () -> tensor<1xf32> loc(#loc1)
%2 = "top.Conv"(%0, %1) : () -> tensor<1xf32> loc(#loc2)
%3 = "top.Relu"(%2) : () -> tensor<1xf32> loc(#loc3)
#loc1 = loc("w")
#loc2 = loc("y_Conv")
#loc3 = loc("\C3\A9_Relu")"#;

    #[test]
    fn the_layers_that_compute_are_listed_as_a_table_names_them() {
        let more = r#"
%4:2 = "top.TopK"(%3) : () -> () loc(#loc4)
%5 = "top.Abs"(%3) : () -> () loc(#loc5)
#loc4 = loc(fused[#loc6, #loc5])
#loc5 = loc("has space")
#loc6 = loc("a\\b")"#;
        assert_eq!(computing_layers(&format!("{MODULE}{more}")), ["y_Conv", "é_Relu", "a\\b"]);
    }

    #[test]
    fn only_layers_may_be_named() {
        ensure_known("# op format\r\n\r\ny_Conv F16\r\né_Relu F32", MODULE).unwrap();
        for wrong in ["y_Conv FP16", "y_Conv", "y_Conv F16\ny_Conv INT8"] {
            assert!(ensure_known(wrong, MODULE).unwrap_err().to_string().starts_with("line"));
        }
        assert!(ensure_known("w F16", MODULE).is_err());
        let error = ensure_known("y F16", MODULE).unwrap_err().to_string();
        assert!(error.contains("names `y`") && error.contains("as `y_Conv`"), "{error}");
    }
}
