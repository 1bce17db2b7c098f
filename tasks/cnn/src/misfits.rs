//! Settings that do not fit the model, refused before anything is installed or run.

use anyhow::{Result, bail};
use mlkiln_exec::warn;
use mlkiln_import::describe_inputs;
use mlkiln_onnx::{Dimension, Value};
use mlkiln_plan::Settings;
use mlkiln_plan::commands::count;
use mlkiln_samples::Sample;

use crate::arguments::{channels, numbers};
use crate::shapes::{ensure_outputs_exist, input_shapes};
use crate::transform::Transform;

/// Other formats by extension: what such a file is, and how it becomes ONNX.
#[rustfmt::skip]
const OTHER_FORMATS: &[(&[&str], &str, &str)] = &[
    (&["tflite"], "a TensorFlow Lite", "`python -m tf2onnx.convert --tflite MODEL.tflite --output MODEL.onnx`"),
    (
        &["caffemodel", "prototxt"],
        "a Caffe",
        "`python -m caffe2onnx.convert --prototxt MODEL.prototxt --caffemodel MODEL.caffemodel --onnx MODEL.onnx`",
    ),
    (&["pt", "pth", "pt2"], "a PyTorch", "torch.onnx.export"),
    (&["h5", "keras"], "a Keras", "tf2onnx"),
    (&["pdmodel", "pdiparams"], "a PaddlePaddle", "paddle2onnx"),
];

/// The most channels that an image has.
const MAX_CHANNELS: u64 = 4;

/// Refuses a model that is named as one of another format.
pub fn ensure_onnx(settings: &Settings) -> Result<()> {
    let written = settings.text("model").unwrap_or_default();
    let extension = written.rsplit_once('.').map_or("", |(_, end)| end).to_lowercase();
    let Some((_, what, how)) = OTHER_FORMATS.iter().find(|other| other.0.contains(&&*extension))
    else {
        return Ok(());
    };
    let problem = settings.problem("model", format_args!("`{written}` is {what} model, not ONNX"));
    bail!(problem.help(format_args!("convert it to ONNX with {how}; a [task] can run that")))
}

/// Refuses shapes, outputs and preprocessing that the model cannot have. `examples` has a sample
/// from each source that the build uses.
pub fn ensure_model_fits(
    settings: &Settings,
    transform: &Transform,
    examples: &[Sample],
) -> Result<()> {
    let Some(model) = transform.model.summary() else { return Ok(()) };
    let key = if settings.has("input_shapes") { "input_shapes" } else { "model" };
    let shapes = input_shapes(&transform.shapes, model, None)
        .map_err(|error| settings.problem(key, error))?;
    ensure_outputs_exist(&transform.output_names, model)
        .map_err(|error| settings.problem("output_names", error))?;
    let axis = match settings.text("channel_format") {
        Some("none") => return Ok(()),
        Some("nhwc") => 3,
        _ => 1,
    };
    let images = || model.inputs.iter().zip(&shapes).filter(|(_, shape)| shape.len() == 4);
    for (input, shape) in images() {
        if let Some(Dimension::Fixed(own)) = input.shape.as_ref().and_then(|own| own.get(axis))
            && (1..=MAX_CHANNELS).contains(own)
            && *own != shape[axis]
        {
            let given = count(shape[axis], "channel");
            let message = format!("the input {} cannot have {given}", describe_inputs([input]));
            bail!(settings.problem("input_shapes", message));
        }
    }
    let has_images = settings.flag("fuse_preprocess") || examples.iter().any(|x| !x.is_arrays());
    let describes_images = settings.has("pixel_format")
        || numbers(settings, "mean")?.len() > 1
        || numbers(settings, "scale")?.len() > 1;
    match images().next() {
        Some((input, shape)) if has_images || (describes_images && examples.is_empty()) => {
            ensure_channels(settings, input, shape, axis)
        }
        _ => Ok(()),
    }
}

/// Says so if the target has preprocessing, and no sample of `examples` that it would apply to.
pub fn warn_of_unused_preprocessing(settings: &Settings, examples: &[Sample]) {
    let has_images = settings.flag("fuse_preprocess") || examples.iter().any(|x| !x.is_arrays());
    let keys = ["mean", "scale", "resize_dims"].into_iter().filter(|key| settings.has(key));
    for key in keys.filter(|_| !has_images && !examples.is_empty()) {
        warn(format_args!(
            "{}: `{key}` has no effect on .npy and .npz samples, which reach the model as they are",
            settings.name()
        ));
    }
}

fn ensure_channels(settings: &Settings, input: &Value, shape: &[u64], axis: usize) -> Result<()> {
    let given = channels(settings) as u64;
    if shape[axis] == given {
        return Ok(());
    }
    let help = match (shape[axis], shape[4 - axis]) {
        (1, _) => "set `pixel_format = \"gray\"`",
        (3, _) => "set `pixel_format` to \"rgb\" or \"bgr\"",
        (4, _) => "set `pixel_format = \"rgba\"`",
        (_, 1 | 3 | 4) if axis == 1 => "its channels come last, so set `channel_format = \"nhwc\"`",
        (_, 1 | 3 | 4) => "its channels come first, so set `channel_format = \"nchw\"`",
        _ => "it takes no images, so use .npy samples and set `channel_format = \"none\"`",
    };
    let message = format!(
        "the input {} has {}, but images in the `pixel_format` {} have {given}",
        describe_inputs([input]),
        count(shape[axis], "channel"),
        settings.text("pixel_format").unwrap_or_default()
    );
    let key = ["pixel_format", "mean", "scale"].into_iter().find(|key| settings.has(key));
    bail!(settings.problem(key.unwrap_or("model"), message).help(help))
}
