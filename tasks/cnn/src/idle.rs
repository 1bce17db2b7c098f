//! Names the keys and flags that can have no effect beside a target's other settings.

use mlkiln_exec::warn;
use mlkiln_plan::{Planner, Settings};

/// Keys and passed flags, when they are idle, and the words for that.
type Rule = (&'static [&'static str], fn(&Settings) -> bool, &'static str);

const CALIBRATION: &[&str] = &["input_num", "tune_num", "cali_method", "calibration_args"];

#[rustfmt::skip]
const RULES: &[Rule] = &[
    (CALIBRATION, is_float, "unless `quantize` is int8"),
    (
        &["asymmetric", "calibration_table", "mixed_precision", "--matmul_perchannel", "--do_winograd"],
        is_float,
        "unless `quantize` is int8",
    ),
    (CALIBRATION, |set| set.has("calibration_table"), "with a finished `calibration_table`"),
    (
        &["quant_input", "quant_output"],
        |set| set.text("quantize") == Some("f32") && !set.has("quantize_table"),
        "when `quantize` is f32",
    ),
    (&["compare_all", "skip_validation", "--tolerance"], |set| !set.has("test_input"), "without a `test_input`"),
    (&["excepts"], |set| !set.has("test_input") && !set.flag("check"), "without a `test_input` or a check"),
    (&["correctness"], |set| set.flag("skip_validation"), "with `skip_validation`"),
    (
        &["mean", "scale", "pixel_format", "resize_dims", "keep_aspect_ratio"],
        |set| set.text("channel_format") == Some("none"),
        "when `channel_format` is none",
    ),
    (&["keep_ratio_mode", "pad_value", "pad_type"], |set| !set.flag("keep_aspect_ratio"), "without `keep_aspect_ratio`"),
    (
        &["pad_value", "pad_type"],
        |set| set.text("keep_ratio_mode") == Some("short_side_scale"),
        "when `keep_ratio_mode` is short_side_scale",
    ),
    (&["--aligned_input"], |set| !set.flag("fuse_preprocess"), "without `fuse_preprocess`"),
    (
        &["--q_group_size", "--q_symmetric"],
        |set| !set.has("quantize_table"),
        "unless a `quantize_table` has layers whose weights alone are quantised",
    ),
    (
        &["--expected_cos", "--min_layer_cos", "--max_float_layers", "--inference_num", "--bc_inference_num",
          "--fp_type", "--global_compare_layers", "--quantize_method_list", "--benchmark_method",
          "--mix_mode", "--cluster", "--part_quantize", "--custom_operator"],
        |_| true,
        "here, since only tpu_mlir's own tables of layers use it; `mixed_precision` makes such a table",
    ),
];

fn is_float(settings: &Settings) -> bool {
    settings.text("quantize") != Some("int8")
}

/// Warns of each idle key and flag, unless another variant of the same table has a use for it.
pub fn warn_of_idle_settings(planner: &Planner, settings: &Settings) {
    let table_of = |settings: &Settings| settings.name().split('.').next().map(str::to_owned);
    let mut names: Vec<_> = RULES.iter().flat_map(|rule| rule.0).collect();
    names.sort_unstable();
    names.dedup();
    for name in names.into_iter().filter(|name| is_set(settings, name)) {
        let Some(when) = why_idle(settings, name) else { continue };
        let mut others = planner.file().targets().iter().map(|target| &target.settings);
        let uses_it = |other: &Settings| {
            is_set(other, name)
                && why_idle(other, name).is_none()
                && table_of(other) == table_of(settings)
        };
        if !others.any(uses_it) {
            warn(format_args!("{}: `{name}` has no effect {when}", settings.name()));
        }
    }
}

fn why_idle(settings: &Settings, name: &str) -> Option<&'static str> {
    let mut rules = RULES.iter().filter(|(names, ..)| names.contains(&name));
    rules.find(|(_, is_idle, _)| is_idle(settings)).map(|rule| rule.2)
}

fn is_set(settings: &Settings, name: &str) -> bool {
    if !name.starts_with("--") {
        return settings.json(name).is_some_and(|value| value != false);
    }
    let lists = ["transform_args", "calibration_args", "deploy_args"];
    let items = lists.into_iter().flat_map(|key| settings.texts(key));
    items.flat_map(|item| item.split([' ', '='])).any(|word| word == name)
}
