//! The keys of `[lower.NAME]`.

use mlkiln_import::lowering::{Destination, Stage};
use mlkiln_import::{INPUT_SHAPES, TRUST_REMOTE_CODE};
use mlkiln_plan::{Fallback, Setting, Type};

const STAGE: Type = Type::Choice(Stage::NAMES);

pub const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "An .onnx file, a .pt2 file of torch.export, or Torch MLIR.")
        .required(),
    Setting::new("to", Type::Choice(Destination::NAMES), "The dialect to lower to.").required(),
    INPUT_SHAPES,
    TRUST_REMOTE_CODE,
    Setting::new("passes", PASSES, "More passes of torch-mlir-opt: a list, or lists by stage."),
    Setting::new("until", STAGE, "The stage to stop after, if not the last."),
    Setting::new(
        "emit",
        Type::List(&STAGE),
        "Stages whose IR is delivered too, as NAME.STAGE.mlir.",
    ),
    Setting::new(
        "rewrite",
        Type::Flag,
        "Whether ONNX's operators are first rewritten into those that torch-mlir lowers well.",
    )
    .or(Fallback::True),
];

const LIST: Type = Type::List(&Type::Text);

/// What the key `passes` accepts.
const PASSES: Type = Type::Either(&[
    Type::Table(&[
        Setting::new("import", LIST, "Passes to run on the imported model."),
        Setting::new("torch", LIST, "Passes to run once it meets the Torch backend contract."),
        Setting::new("convert", LIST, "Passes to run while it has torch_c ops."),
        Setting::new("finalize", LIST, "Passes to run before the backend's contract check."),
        Setting::new("verify", LIST, "Passes to run last."),
    ]),
    LIST,
]);
