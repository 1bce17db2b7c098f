//! `mlkiln init` and `mlkiln inspect` for an ONNX file, here or on the hub.

use anyhow::{Context, Result};
use mlkiln_import::OnnxModel;
use mlkiln_onnx::{Dimension, Summary, Value};
use mlkiln_plan::commands::{FileCommands, Host, count};
use serde_json::json;

pub(crate) const COMMANDS: FileCommands = FileCommands { ending: ".onnx", init, inspect };

fn init(host: &dyn Host, model: &str, keys: &str) -> Result<String> {
    let summary = read(host, model, keys)?;
    let name = target_name(model);
    let mut text = format!(
        "# `mlkiln build` compiles this model into out/{name}/. As [c.{name}], it becomes C.\n\n\
         [cnn.{name}]\nmodel = {}\n{keys}",
        quoted(model)
    );
    for (key, example) in [("chip", "bm1684x"), ("quantize", "f16")] {
        if !keys.lines().any(|line| line.starts_with(&format!("{key} ="))) {
            text += &format!("# {key} = \"{example}\"\n");
        }
    }
    let open: Vec<_> = summary.inputs.iter().filter(|it| it.fixed_shape().is_none()).collect();
    if !open.is_empty() {
        text += &format!(
            "\n# The model leaves lengths open, and each is 1 here. Write those that you need.\n\
             [cnn.{name}.input_shapes]\n"
        );
    }
    for input in open {
        let length = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => *length,
            Dimension::Dynamic(_) => 1,
        };
        let shape: Vec<_> = input.shape.iter().flatten().map(length).collect();
        let declared = input.shape_text().replace(char::is_control, " ");
        text += &format!("{} = {shape:?} # {declared}\n", quoted(&input.name));
    }
    Ok(text)
}

fn inspect(host: &dyn Host, model: &str, as_json: bool) -> Result<()> {
    let Summary { opset, inputs, outputs, data_files, .. } = read(host, model, "")?;
    if as_json {
        let list = |values: &[Value]| -> Vec<_> {
            values.iter().map(|it| json!({"name": it.name, "shape": it.shape_text()})).collect()
        };
        return host.answer_json(&json!({
            "format": "onnx", "opset": opset, "inputs": list(&inputs), "outputs": list(&outputs),
            "data_files": Vec::from_iter(data_files.keys()),
        }));
    }
    host.answer(&format_args!("format  ONNX, opset {opset}"));
    for (role, values) in [("input ", &inputs), ("output", &outputs)] {
        for value in values {
            let line = format!("{role}  {} {}", value.name, value.shape_text());
            host.answer(&line.replace(char::is_control, "?"));
        }
    }
    if !data_files.is_empty() {
        host.answer(&format_args!("data    {} beside it", count(data_files.len(), "file")));
    }
    Ok(())
}

/// What the file says about itself, found as a target with these further `keys` would find it.
fn read(host: &dyn Host, model: &str, keys: &str) -> Result<Summary> {
    let project = host.open(&format!("[cnn.model]\nmodel = {}\n{keys}", quoted(model)))?;
    let planner = project.planner();
    let found = OnnxModel::find(planner, &planner.file().targets()[0].settings)?;
    found.summary().cloned().context("the model has not been built")
}

/// The file's name without its ending; on the hub, where that is often `model`, the repository's.
fn target_name(model: &str) -> String {
    let name = match mlkiln_plan::strip_hub_prefix(model) {
        Some(spec) => spec.split('/').nth(1),
        None => model.rsplit('/').next().and_then(|file| Some(file.rsplit_once('.')?.0)),
    };
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
    let name: String =
        name.unwrap_or_default().to_lowercase().chars().take(40).map(plain).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("model").to_owned()
}

/// `text` as a string of TOML.
fn quoted(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}
