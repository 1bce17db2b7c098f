//! The settings of a `[cnn.NAME]`, read and checked.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use mlkiln_graph::Input;
use mlkiln_import::{InputShapes, OnnxModel};
use mlkiln_plan::{Planner, Settings};

use crate::arguments::Arguments;
use crate::check::{Check, Sample};
use crate::chip::Chip;
use crate::deploy::Deployment;
use crate::samples::Samples;
use crate::shapes::shapes_argument;
use crate::transform::Transform;
use crate::transformed::TestInput;

/// What one target asks for.
pub struct Target {
    pub transform: Transform,
    pub thresholds: Thresholds,
    pub calibration_arguments: Arguments,
    pub deployment: Deployment,
    pub check: Option<Check>,
    /// Empty if the model keeps its own batch size.
    pub batch_sizes: BTreeSet<u64>,
}

/// Where the thresholds of an int8 model come from.
pub enum Thresholds {
    NotNeeded,
    Given(Input),
    Calibrated(Samples),
}

impl Target {
    pub fn read(planner: &Planner, settings: &Settings) -> Result<Self> {
        let chip = Chip::read(settings)?;
        let transform_arguments = Arguments::transform(settings)?;
        let deploy_arguments = Arguments::deploy(settings)?;
        let calibration_arguments = Arguments::calibration(settings)?;
        let thresholds = thresholds(planner, settings)?;
        let test = test_input(planner, settings)?;
        let deployment = Deployment {
            chip,
            arguments: deploy_arguments,
            quantize_table: file(planner, settings, "quantize_table")?,
            test: test.clone(),
            takes_raw_images: settings.flag("fuse_preprocess"),
        };
        let model = OnnxModel::find(planner, settings)?;
        let shapes = InputShapes::read(settings)?;
        if let Some(Err(error)) = model.summary().map(|own| shapes_argument(&shapes, own, None)) {
            let key = if settings.has("input_shapes") { "input_shapes" } else { "model" };
            bail!(settings.problem(key, error));
        }
        let check = settings.flag("check").then(|| {
            let sample = sample(planner, settings, test.clone(), &thresholds);
            Check::read(settings, model.clone(), sample)
        });
        Ok(Self {
            check: check.transpose()?,
            transform: Transform { model, shapes, arguments: transform_arguments, test },
            thresholds,
            calibration_arguments,
            deployment,
            batch_sizes: settings.integers("batch_sizes").into_iter().collect(),
        })
    }
}

fn file(planner: &Planner, settings: &Settings, key: &str) -> Result<Option<Input>> {
    settings.text(key).map(|written| planner.input(settings, key, written)).transpose()
}

/// What the check runs on.
fn sample(
    planner: &Planner,
    settings: &Settings,
    test: Option<TestInput>,
    thresholds: &Thresholds,
) -> Sample {
    match (test, thresholds) {
        (Some(test), _) => Sample::TestInput(test),
        (None, Thresholds::Calibrated(samples)) => Sample::FirstOf(samples.clone()),
        // A float format needs no dataset, so it builds where that is absent or unusable.
        _ => ["dataset", "calibration"]
            .into_iter()
            .find(|key| settings.has(key))
            .and_then(|key| Samples::find(planner, settings, key).ok())
            .map_or(Sample::Seeded, Sample::FirstOf),
    }
}

fn thresholds(planner: &Planner, settings: &Settings) -> Result<Thresholds> {
    if settings.text("quantize") != Some("int8") {
        return Ok(Thresholds::NotNeeded);
    }
    let sources = ["dataset", "calibration", "calibration_table"];
    match sources.into_iter().filter(|key| settings.has(key)).collect::<Vec<_>>()[..] {
        [key @ "calibration_table"] => {
            let written = settings.text(key).unwrap_or_default();
            Ok(Thresholds::Given(planner.input(settings, key, written)?))
        }
        [key] => Ok(Thresholds::Calibrated(Samples::find(planner, settings, key)?)),
        [] => bail!(settings.problem("quantize", "int8 needs calibration").help(
            "name a folder of samples as `dataset`, or a finished table as `calibration_table`"
        )),
        [first, second, ..] => {
            let message = format!("`{first}` and `{second}` cannot both be set");
            bail!(settings.problem(second, message).help("remove one"))
        }
    }
}

fn test_input(planner: &Planner, settings: &Settings) -> Result<Option<TestInput>> {
    let Some(input) = file(planner, settings, "test_input")? else { return Ok(None) };
    let written = settings.text("test_input").unwrap_or_default().to_lowercase();
    let name = match written.rsplit('.').next().unwrap_or_default() {
        "npy" | "npz" if settings.flag("fuse_preprocess") => {
            bail!(
                settings
                    .problem("test_input", "with `fuse_preprocess`, `test_input` must be an image")
            )
        }
        extension @ ("jpg" | "jpeg" | "png" | "yuv" | "npy" | "npz") => {
            format!("test_input.{extension}")
        }
        _ => bail!(
            settings.problem("test_input", "`test_input` must be a .jpg, .png, .npy or .npz file")
        ),
    };
    Ok(Some(TestInput { input, name }))
}
