//! What the key `model` names: an ONNX file, a `torch.export` program, or MLIR.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_graph::Input;
use mlkiln_plan::{Planner, Problem, Setting, Settings, Type};
use serde_json::{Value, json};

use crate::dialect::{Dialect, ONNX_MLIR, ONNX_MLIR_HELP, may_be_mlir};
use crate::ends::{FileEnds, checked_input};
use crate::onnx::OnnxModel;
use crate::shapes::InputShapes;

/// The key `trust_remote_code`, for the kinds that take a [`Model`].
pub const TRUST_REMOTE_CODE: Setting =
    Setting::new("trust_remote_code", Type::Flag, "Load a .pt2 file even if that runs code in it.");

/// A target's model, with the shapes that its inputs are to have.
pub struct Model {
    /// The model's name in Build.toml, for messages.
    pub written: String,
    pub(crate) format: Format,
    pub(crate) shapes: InputShapes,
    /// Whether loading it may run code that it holds.
    pub(crate) is_trusted: bool,
}

pub(crate) enum Format {
    Onnx(OnnxModel),
    /// A program saved by `torch.export.save`.
    Export(Input),
    /// MLIR, with its dialect unless it has yet to be built.
    Mlir(Input, Option<Dialect>),
}

impl Model {
    /// Reads the keys `model`, [`trust_remote_code`](TRUST_REMOTE_CODE) and
    /// [`input_shapes`](crate::INPUT_SHAPES).
    pub fn find(planner: &Planner, settings: &Settings) -> Result<Self> {
        let written = settings.text("model").context("`model` is required")?;
        let shapes = InputShapes::read(settings)?;
        let extension = written.rsplit_once('.').map(|(_, end)| end.to_lowercase());
        let format = match extension.as_deref() {
            found if found == Some("onnx") || mlkiln_plan::is_on_hub(written) => {
                let model = OnnxModel::find(planner, settings)?;
                if let Some(Err(error)) = model.summary().map(|model| shapes.fix_dynamic(model)) {
                    bail!(settings.problem("input_shapes", error));
                }
                Format::Onnx(model)
            }
            Some("pt2") => find_export(planner, settings, written)?,
            Some("pt" | "pth" | "safetensors") => {
                bail!(refusal(settings, written, "is no exported model").help(
                    "save one with torch.export.save as a .pt2 file, or export an .onnx file"
                ))
            }
            _ if !shapes.is_empty() => bail!(
                settings
                    .problem("input_shapes", "`input_shapes` is for .onnx and .pt2 models")
                    .help("in MLIR, write the shapes in the function's signature")
            ),
            _ => find_mlir(planner, settings, written)?,
        };
        let is_trusted = settings.flag("trust_remote_code");
        Ok(Self { written: written.to_owned(), format, shapes, is_trusted })
    }

    /// The library that defines what the model gives. MLIR has none.
    pub fn reference_name(&self) -> Option<&'static str> {
        match self.format {
            Format::Onnx(_) => Some("onnxruntime"),
            Format::Export(_) => Some("torch"),
            Format::Mlir(..) => None,
        }
    }

    /// What a script needs to load a `torch.export` program. Only the script learns how many inputs
    /// that has.
    pub(crate) fn export_settings(&self) -> Value {
        json!({
            "shapes": self.shapes,
            "shapes_for_one_input": self.shapes.for_one_input(),
            "trust_remote_code": self.is_trusted,
        })
    }

    /// The model's files, if it is in the ONNX format.
    pub fn onnx(&self) -> Option<&OnnxModel> {
        match &self.format {
            Format::Onnx(model) => Some(model),
            _ => None,
        }
    }
}

fn find_export(planner: &Planner, settings: &Settings, written: &str) -> Result<Format> {
    let input = checked_input(planner, settings, "model", written, |ends| {
        ensure!(
            is_zip_archive(ends),
            refusal(
                settings,
                written,
                "is cut short or is no .pt2 file: it is no whole zip archive"
            )
            .help("save it again with torch.export.save")
        );
        Ok(())
    })?;
    Ok(Format::Export(input))
}

/// Whether it starts with a zip's first entry, and has the record that ends a zip's directory.
fn is_zip_archive(ends: &FileEnds) -> bool {
    ends.start.starts_with(b"PK\x03\x04") && ends.end.windows(4).any(|four| four == b"PK\x05\x06")
}

fn find_mlir(planner: &Planner, settings: &Settings, written: &str) -> Result<Format> {
    let input = checked_input(planner, settings, "model", written, |ends| {
        ensure!(
            !ends.is_large() || may_be_mlir(ends),
            refusal(settings, written, "is not MLIR")
                .help("`model` must be MLIR, as UTF-8 or bytecode, or be named *.onnx or *.pt2")
        );
        Ok(())
    })?;
    let dialect = match &input {
        Input::Source(file) => Some(Dialect::of(planner.store(), file.digest(), || file.read())?),
        Input::Output(..) => None,
    };
    if dialect == Some(Dialect::OnnxMlir) {
        bail!(refusal(settings, written, ONNX_MLIR).help(ONNX_MLIR_HELP));
    }
    Ok(Format::Mlir(input, dialect))
}

fn refusal(settings: &Settings, written: &str, why: &str) -> Problem {
    settings.problem("model", format_args!("`{written}` {why}"))
}
