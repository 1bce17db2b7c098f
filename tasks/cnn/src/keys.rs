//! The keys of `[cnn.NAME]`. Most are flags of tpu_mlir's three scripts, with their defaults.

use mlkiln_import::INPUT_SHAPES;
use mlkiln_plan::Fallback::{Integer, Text, True};
use mlkiln_plan::{Setting, Type};
use mlkiln_samples::EVAL;
use mlkiln_tpu::device::MAX_DEVICE_MEMORY;

use crate::chip::CHIP_NAMES;

const NUMBERS: Type = Type::Either(&[Type::List(&Type::Float), Type::Float, Type::Text]);
const TEXTS: Type = Type::List(&Type::Text);
const COUNT: Type = Type::Integer(0, 1 << 24);
const PIXEL_FORMATS: &[&str] = &["rgb", "bgr", "gray", "rgba", "gbrg", "grbg", "bggr", "rggb"];
const METHODS: &[&str] = &["kl", "mse", "max", "percentile9999", "aciq_gauss", "aciq_laplace"];

#[rustfmt::skip]
pub const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "An .onnx file, or hf:ORG/NAME/FILE.onnx.").required(),
    Setting::new("model_name", Type::Text, "The net's name in the bmodel; by default the file's."),
    INPUT_SHAPES,
    Setting::new("output_names", TEXTS, "Tensors to give instead of the model's outputs."),
    Setting::new("batch_sizes", Type::List(&Type::Integer(1, 1 << 16)), "Batch sizes to combine into one bmodel."),

    Setting::new("mean", NUMBERS, "What is subtracted from each channel of an image."),
    Setting::new("scale", NUMBERS, "What each channel is multiplied by, after `mean` is subtracted."),
    Setting::new("pixel_format", Type::Choice(PIXEL_FORMATS), "The order of channels that the model takes.").or(Text("bgr")),
    Setting::new("channel_format", Type::Choice(&["nchw", "nhwc", "none"]), "The order of axes; `none` if the input is no image.").or(Text("nchw")),
    Setting::new("resize_dims", Type::Pair, "The height and width that an image gets before it is cropped."),
    Setting::new("keep_aspect_ratio", Type::Flag, "Resize without stretching."),
    Setting::new("keep_ratio_mode", Type::Choice(&["letterbox", "short_side_scale"]), "Whether `keep_aspect_ratio` pads or crops.").or(Text("letterbox")),
    Setting::new("pad_value", Type::Integer(0, 255), "The value of padding.").or(Integer(0)),
    Setting::new("pad_type", Type::Choice(&["center", "normal"]), "Pad on both sides, or below and to the right.").or(Text("center")),

    Setting::new("chip", Type::Choice(&CHIP_NAMES), "The processor.").or(Text("bm1684x")),
    Setting::new("quantize", Type::Choice(&["f32", "f16", "bf16", "int8"]), "The number format.").or(Text("f32")),
    Setting::new("quantize_table", Type::Path, "A file that gives single layers another format."),
    Setting::new("mixed_precision", Type::Flag, "For int8: raise as few layers to 16 bits as the limits in `eval` need."),
    Setting::new("num_core", Type::Integer(1, 8), "How many of the chip's cores to use.").or(Integer(1)),
    Setting::new("asymmetric", Type::Flag, "Give int8 activations a zero point."),
    Setting::new("quant_input", Type::Flag, "Take inputs in the model's own format, not float32."),
    Setting::new("quant_output", Type::Flag, "Give outputs in the model's own format, not float32."),
    Setting::new("fuse_preprocess", Type::Flag, "Let the bmodel take raw images and preprocess them itself."),
    Setting::new("customization_format", Type::Text, "The format of the raw images of `fuse_preprocess`, such as RGB_PACKED."),

    Setting::new("dataset", Type::Path, "For int8: a folder of images, .npy or .npz files to calibrate on, or a text file that lists them."),
    Setting::new("calibration", Type::Path, "Another name for `dataset`."),
    Setting::new("input_num", COUNT, "How many samples of `dataset` to use; 0 for all.").or(Integer(0)),
    Setting::new("tune_num", COUNT, "How many samples to tune the thresholds on.").or(Integer(5)),
    Setting::new("cali_method", Type::Choice(METHODS), "How a threshold is found.").or(Text("kl")),
    Setting::new("calibration_table", Type::Path, "For int8: a finished table, instead of `dataset`."),

    Setting::new("check", Type::Flag, "Run the compiled model on the emulator, and compare it with onnxruntime.").or(True),
    Setting::new("test_input", Type::Path, "An image, .npy or .npz file to check on; each stage is then also compared with the one before."),
    Setting::new("tolerance", NUMBERS, "The least cosine and Euclidean similarity of the quantised model to the float one."),
    Setting::new("correctness", NUMBERS, "The least cosine and Euclidean similarity of the emulated bmodel to the quantised model."),
    Setting::new("excepts", TEXTS, "Tensors that are not compared."),
    Setting::new("compare_all", Type::Flag, "Compare every layer of the quantised model, not only its outputs."),
    Setting::new("skip_validation", Type::Flag, "Do not compare the emulated bmodel with the quantised model."),
    EVAL,
    MAX_DEVICE_MEMORY,

    Setting::new("transform_args", TEXTS, "Further arguments for model_transform.py."),
    Setting::new("calibration_args", TEXTS, "Further arguments for run_calibration.py."),
    Setting::new("deploy_args", TEXTS, "Further arguments for model_deploy.py."),

    Setting::new("model_def", Type::Refused("write `model`"), ""),
    Setting::new("model_data", Type::Refused("convert the Caffe model to ONNX with caffe2onnx, and name that as `model`"), ""),
    Setting::new("data_list", Type::Refused("name the list as `dataset`"), ""),
    Setting::new("processor", Type::Refused("write `chip`"), ""),
    Setting::new("test_reference", Type::Refused("the reference is computed from `test_input`"), ""),
    Setting::new("test_result", Type::Refused("the reference is computed from `test_input`"), ""),
];
