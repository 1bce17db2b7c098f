//! The settings of a `[cnn.NAME]`, read and checked.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use mlkiln_graph::Input;
use mlkiln_import::{InputShapes, OnnxModel};
use mlkiln_plan::figures::Limit;
use mlkiln_plan::{Planner, Settings};
use mlkiln_samples::{EVAL, Evaluation, Location, Sample, Samples};

use crate::arguments::{Arguments, model_name};
use crate::chip::Chip;
use crate::deploy::Comparison;
use crate::measure::{Check, CheckedDataset, Reading};
use crate::misfits;
use crate::transform::Transform;
use crate::transformed::TestInput;

/// What one target asks for.
pub struct Target {
    pub chip: &'static Chip,
    pub transform: Transform,
    pub thresholds: Thresholds,
    pub calibration_arguments: Arguments,
    pub deploy_arguments: Arguments,
    pub quantize_table: Option<Input>,
    pub comparison: Option<Comparison>,
    pub reading: Reading,
    pub check: Option<Check>,
    /// What a build is measured on, and the limits that it must meet, if there are any.
    pub gate: Option<(Evaluation, Vec<Limit>)>,
    /// Whether to search for the layers that must not be int8. Only a target with a gate does.
    pub mixes_precision: bool,
    /// A sample from each source that a build uses, as far as they are known.
    pub examples: Vec<Sample>,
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
        misfits::ensure_onnx(settings)?;
        let chip = Chip::read(settings)?;
        let transform_arguments = Arguments::transform(settings)?;
        let deploy_arguments = Arguments::deploy(settings)?;
        let comparison_arguments = Arguments::comparison(settings)?;
        let calibration_arguments = Arguments::calibration(settings)?;
        let thresholds = thresholds(planner, settings)?;
        let test = test_input(planner, settings)?;
        let gate = gate(planner, settings)?;
        let transform = Transform {
            model: OnnxModel::find(planner, settings)?,
            shapes: InputShapes::read(settings)?,
            name: model_name(settings)?,
            output_names: settings.texts("output_names").into_iter().map(String::from).collect(),
            arguments: transform_arguments,
            test: test.clone(),
        };

        let dataset = checked_dataset(planner, settings, &thresholds, gate.as_ref());
        let test_sample = test.as_ref().map(|test| {
            let written = settings.text("test_input").unwrap_or_default();
            Sample::new(vec![(written.to_owned(), test.input.clone())])
        });
        let test_sample = test_sample.transpose()?;
        let datasets = dataset.iter().map(|dataset| &dataset.samples);
        let datasets = datasets.chain(gate.iter().map(|(evaluation, _)| &evaluation.samples));
        let examples = datasets.filter_map(|samples| samples.known()?.first()).chain(&test_sample);
        let examples: Vec<_> = examples.cloned().collect();
        misfits::ensure_model_fits(settings, &transform, &examples)?;
        let check = settings.flag("check").then(|| Check::read(settings, test_sample, dataset));
        Ok(Self {
            chip,
            thresholds,
            calibration_arguments,
            deploy_arguments,
            quantize_table: file(planner, settings, "quantize_table")?,
            comparison: test.map(|test| Comparison {
                test,
                arguments: comparison_arguments,
                takes_raw_images: settings.flag("fuse_preprocess"),
            }),
            reading: Reading::new(settings, transform.model.clone()),
            transform,
            check: check.transpose()?,
            gate,
            examples,
            mixes_precision: mixes_precision(settings),
            batch_sizes: settings.integers("batch_sizes").into_iter().collect(),
        })
    }
}

/// The key that names the target's calibration data, if one is set.
pub fn dataset_key(settings: &Settings) -> Option<&'static str> {
    ["dataset", "calibration"].into_iter().find(|key| settings.has(key))
}

fn mixes_precision(settings: &Settings) -> bool {
    settings.flag("mixed_precision") && settings.text("quantize") == Some("int8")
}

fn gate(planner: &Planner, settings: &Settings) -> Result<Option<(Evaluation, Vec<Limit>)>> {
    let limits = mlkiln_samples::limits(settings)?;
    if !limits.is_empty() {
        return Ok(Some((Evaluation::read(planner, settings, dataset_key(settings))?, limits)));
    }
    if mixes_precision(settings) {
        let message = "`mixed_precision` needs a limit in `eval`, to know how many layers to raise";
        let problem = settings.problem("mixed_precision", message);
        bail!(
            problem
                .help("write `eval = { dataset = \"FOLDER\", min_top1 = 0.98 }`, or `min_cosine`")
        );
    }
    Ok(None)
}

fn file(planner: &Planner, settings: &Settings, key: &str) -> Result<Option<Input>> {
    settings.text(key).map(|written| planner.input(settings, key, written)).transpose()
}

/// The dataset that the check takes samples from.
fn checked_dataset(
    planner: &Planner,
    settings: &Settings,
    thresholds: &Thresholds,
    gate: Option<&(Evaluation, Vec<Limit>)>,
) -> Option<CheckedDataset> {
    // A target that is not calibrated needs no dataset, so it builds where that is unusable.
    let find = |settings, key| Samples::find(planner, &Location::of_key(settings, key)?).ok();
    let eval = settings.table(EVAL.name);
    let (key, samples) = match (dataset_key(settings), thresholds, gate) {
        (Some(key), Thresholds::Calibrated(samples), _) => (key, samples.clone()),
        (Some(key), ..) => (key, find(settings, key)?),
        (None, _, Some((evaluation, _))) => ("eval.dataset", evaluation.samples.clone()),
        (None, Thresholds::Given(_), None) => ("eval.dataset", find(eval.as_ref()?, "dataset")?),
        _ => return None,
    };
    Some(CheckedDataset { key, samples })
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
        [key] => {
            let location = Location::of_key(settings, key).context("the dataset is no path")?;
            Ok(Thresholds::Calibrated(Samples::find(planner, &location)?))
        }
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
