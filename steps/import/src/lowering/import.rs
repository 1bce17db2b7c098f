//! The node `NAME:import`, which turns each format of model into Torch-dialect bytecode.
//!
//! Its output is [`BYTECODE`], and its facts are a [`Form`].

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use mlkiln_exec::Staged;
use mlkiln_graph::{Estimate, Graph, Input, Node, NodeRef};
use mlkiln_plan::Planner;
use mlkiln_toolchain::{ONNX_PYTHON, TORCH_MLIR};
use serde_json::json;

use super::census::MLIR_FILE;
use super::form::Form;
use super::opt::{BYTECODE, TorchMlirOpt, first_error, was_rejected};
use super::stages::ESTIMATE;
use crate::dialect::{Dialect, ONNX_MLIR, ONNX_MLIR_HELP};
use crate::logic::LOWERING;
use crate::model::{Format, Model};
use crate::onnx::{OnnxFiles, OnnxModel};
use crate::scripts::{EXPORT_FILE, IMPORT_EXPORT, IMPORT_ONNX, run_script, torch_python};

/// The importer for `torch.export`, built for whichever Python has torch. It writes text, which
/// other versions of torch-mlir-opt can read too.
const FX_IMPORTER: &str = "torch_mlir==20261001\n";

/// The operators that rules/for_c.py treats its own way. A model without them has one import for
/// all targets.
#[rustfmt::skip]
const SPECIAL_FOR_C: &[&str] = &[
    "Bernoulli", "Compress", "ConvTranspose", "DequantizeLinear", "Loop", "Multinomial",
    "NonMaxSuppression", "NonZero", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike", "Unique",
];

/// What an import does with ONNX's operators.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnnxOperators {
    /// Rewrites them into those that torch-mlir lowers well.
    Rewrite,
    /// Rewrites them, and gives some the form that generated C is fastest with.
    RewriteForC,
    /// Gives them to torch-mlir as they are.
    Keep,
}

/// Adds `NAME:import` for `model`.
pub fn import(
    planner: &Planner,
    name: &str,
    opt: &Arc<TorchMlirOpt>,
    model: &Model,
    operators: OnnxOperators,
) -> Result<NodeRef> {
    let id = format!("{name}:import");
    match &model.format {
        Format::Onnx(onnx) => import_onnx(planner, id, opt, model, onnx, operators),
        Format::Export(file) => import_export(planner, id, opt, model, file),
        Format::Mlir(file, _) => Ok(import_mlir(planner.graph(), id, opt, file, &model.written)),
    }
}

fn import_onnx(
    planner: &Planner,
    id: String,
    opt: &TorchMlirOpt,
    model: &Model,
    onnx: &OnnxModel,
    operators: OnnxOperators,
) -> Result<NodeRef> {
    let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
    ensure!(
        python.minor() == TORCH_MLIR.python,
        "`onnx_python` is a Python {}, and torch-mlir is installed for {}; name an environment of \
         that version, or none",
        python.minor(),
        TORCH_MLIR.python
    );
    let script = IMPORT_ONNX.job(&python, Some(opt.tool.clone()), OnnxFiles::STAGED, BYTECODE)?;
    let rewrite = operators != OnnxOperators::Keep;
    let shapes = model.shapes.clone();
    let written = model.written.clone();
    onnx.with_files(planner.graph(), &id.clone(), move |graph, files| {
        let is_c = operators == OnnxOperators::RewriteForC;
        if is_c && let Some((message, help)) = shapes.left_dynamic(&files.summary)? {
            bail!("`{written}`: {message}\n{help}");
        }
        let for_c = is_c && SPECIAL_FOR_C.iter().any(|&op| files.summary.operators.contains(op));
        let shapes = json!(shapes.fix_dynamic(&files.summary)?);
        let node = Node::new(id.clone(), "lower-import-onnx", LOWERING)
            .setting("rewrite", rewrite)
            .setting("for C", for_c)
            .setting("input_shapes", &shapes)
            .estimate(Estimate { seconds: 2.0, ..ESTIMATE });
        let job =
            script.with_settings(&json!({"shapes": shapes, "rewrite": rewrite, "for_c": for_c}))?;
        let written = written.clone();
        Ok(graph.add(script.declare(files.declare(node)), move |run| {
            let mut job = job.clone();
            files.stage(run, &mut job)?;
            let folder = run_script(run, &job, &written)?;
            run.set_facts(&Form::Onnx)?;
            run.keep(&folder, BYTECODE)
        }))
    })
}

fn import_export(
    planner: &Planner,
    id: String,
    opt: &Arc<TorchMlirOpt>,
    model: &Model,
    file: &Input,
) -> Result<NodeRef> {
    let python = torch_python(planner)?;
    let importer = python.extra("torch_mlir", FX_IMPORTER);
    let script = IMPORT_EXPORT.job(&python, Some(importer), EXPORT_FILE, MLIR_FILE)?;
    let node = Node::new(id, "lower-import-export", LOWERING)
        .setting("input_shapes", json!(model.shapes))
        .setting("trust_remote_code", model.is_trusted)
        .input("model", file)
        .estimate(Estimate { seconds: 10.0, memory: 1 << 30, disk: 0 });
    let job = script.with_settings(&model.export_settings())?;
    let opt = opt.clone();
    let file = file.clone();
    let written = model.written.clone();
    Ok(planner.graph().add(script.declare(opt.declare(node)), move |run| {
        let mut job = job.clone();
        job.input(EXPORT_FILE, run.stage(&file)?)?;
        let folder = run_script(run, &job, &written)?;
        let text = Staged::Bytes(fs_err::read(folder.path(MLIR_FILE))?);
        let folder = opt.transform(run, text, "")?;
        run.set_facts(&Form::Export)?;
        run.keep(&folder, BYTECODE)
    }))
}

/// Adds the node `id`, which imports the MLIR `file` that Build.toml calls `written`.
pub fn import_mlir(
    graph: &Graph,
    id: String,
    opt: &Arc<TorchMlirOpt>,
    file: &Input,
    written: &str,
) -> NodeRef {
    let node = Node::new(id, "lower-import-mlir", LOWERING).input("model", file).estimate(ESTIMATE);
    let opt = opt.clone();
    let file = file.clone();
    let written = written.to_owned();
    graph.add(opt.declare(node), move |run| {
        let staged = run.stage(&file)?;
        let error = match opt.transform(run, staged, "") {
            Ok(folder) => {
                let form = Form::of(&opt.keep_and_count(run, &folder)?);
                return run.set_facts(&form);
            }
            Err(error) => error,
        };
        Err(match first_error(run)?.filter(|_| was_rejected(&error)) {
            Some(_) if Dialect::detect(&run.read_input(&file)?) == Dialect::OnnxMlir => {
                anyhow!("`{written}` {ONNX_MLIR}\n{ONNX_MLIR_HELP}")
            }
            Some((place, words)) => anyhow!(
                "{}: {words:.300}\n`model` must be Torch MLIR, or be named *.onnx or *.pt2",
                place.replacen(MLIR_FILE, &written, 1)
            ),
            None => error,
        })
    })
}
