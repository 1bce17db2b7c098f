//! The three kinds of model, and the node that imports each as Torch-dialect MLIR.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use mlkiln_exec::{Job, Staged};
use mlkiln_graph::{Estimate, Graph, Input, Node, NodeRef};
use mlkiln_onnx::{MODEL_FILE, OnnxModel, Summary};
use mlkiln_plan::{Planner, Settings};
use mlkiln_toolchain::{ONNX_PYTHON, TORCH_MLIR, TORCH_PYTHON, UPSTREAM};
use serde_json::json;

use crate::census::MLIR_FILE;
use crate::dialect::{Dialect, ONNX_MLIR, ONNX_MLIR_HELP};
use crate::opt::{BYTECODE, Opt, first_error, was_rejected};
use crate::scripts::{IMPORT_EXPORT, IMPORT_ONNX, Program};
use crate::shapes::Shapes;
use crate::stages::Form;

/// The importer for `torch.export`, built for whichever Python has torch. It writes text, which
/// other versions of torch-mlir-opt can read too.
const FX_IMPORTER: &str = "torch_mlir==20261001\n";

/// What the key `model` names.
pub struct Model {
    written: String,
    pub file: File,
}

pub enum File {
    Onnx(Onnx),
    /// A program saved by `torch.export.save`.
    Export(Input, Shapes),
    /// MLIR, with its dialect unless it has yet to be built.
    Mlir(Input, Option<Dialect>),
}

/// An ONNX model and the shapes to give its inputs.
#[derive(Clone)]
pub struct Onnx {
    pub model: OnnxModel,
    shapes: Shapes,
    rewrite: bool,
}

impl Model {
    pub fn find(planner: &Planner, settings: &Settings, rewrite: bool) -> Result<Self> {
        let written = settings.text("model").context("`model` is required")?;
        let (shapes, input) =
            (Shapes::read(settings), || planner.input(settings, "model", written));
        let extension = written.rsplit_once('.').map(|(_, end)| end.to_lowercase());
        let refuse = |message: &str, help: &str| {
            settings.problem("model", format_args!("`{written}` {message}")).help(help)
        };
        let file = match extension.as_deref() {
            found if found == Some("onnx") || written.starts_with("hf:") => {
                let model = OnnxModel::find(planner, settings, "model")?;
                if let Some(Err(message)) = model.summary().map(|summary| shapes.resolve(summary)) {
                    bail!(settings.problem("input_shapes", message));
                }
                File::Onnx(Onnx { model, shapes, rewrite })
            }
            Some("pt2") => File::Export(input()?, shapes),
            Some("pt" | "pth" | "safetensors") => bail!(refuse(
                "is no exported model",
                "save one with torch.export.save as a .pt2 file, or export an .onnx file"
            )),
            _ if !shapes.is_empty() => bail!(
                settings
                    .problem("input_shapes", "`input_shapes` is for .onnx and .pt2 models")
                    .help("in MLIR, write the shapes in the function's signature")
            ),
            _ => {
                let input = input()?;
                let dialect = match &input {
                    Input::Source(file) => {
                        Some(Dialect::of(planner.store(), file.digest(), || file.read())?)
                    }
                    Input::Output(..) => None,
                };
                if dialect == Some(Dialect::OnnxMlir) {
                    bail!(refuse(ONNX_MLIR, ONNX_MLIR_HELP));
                }
                File::Mlir(input, dialect)
            }
        };
        Ok(Self { written: written.to_owned(), file })
    }

    pub fn written(&self) -> &str {
        &self.written
    }

    /// Adds `NAME:import`, whose output is [`BYTECODE`] and whose facts are a [`Form`].
    pub fn import(&self, planner: &Planner, name: &str, opt: &Opt) -> Result<NodeRef> {
        let (graph, model) = (planner.graph(), self.written.clone());
        Ok(match &self.file {
            File::Mlir(input, _) => import_mlir(graph, name, opt, input, &model),
            File::Onnx(onnx) => {
                let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
                ensure!(
                    python.minor() == TORCH_MLIR.python,
                    "`onnx_python` is a Python {}, and torch-mlir is installed for {}; name an \
                     environment of that version, or none",
                    python.minor(),
                    TORCH_MLIR.python
                );
                let packages = Some(opt.tool.clone());
                import_onnx(
                    graph,
                    name,
                    onnx.clone(),
                    Program { script: &IMPORT_ONNX, python, packages, model },
                )
            }
            File::Export(input, shapes) => {
                // tpu_mlir's environment has torch, and most who have it want no second copy.
                let chosen =
                    if TORCH_PYTHON.is_chosen(planner) { &TORCH_PYTHON } else { &UPSTREAM };
                let python = mlkiln_toolchain::python(planner, chosen)?;
                let packages = Some(python.extra("torch_mlir", FX_IMPORTER));
                let program = Program { script: &IMPORT_EXPORT, python, packages, model };
                import_export(graph, name, opt.clone(), input.clone(), shapes, program)
            }
        })
    }
}

impl Onnx {
    /// The shapes that replace dynamic ones.
    pub fn fixed_shapes(&self, summary: &Summary) -> Result<BTreeMap<String, Vec<u64>>> {
        self.shapes.resolve(summary).map_err(Error::msg)
    }

    /// Keys `node` on the model and its shapes, however those were spelt.
    pub fn declare(&self, node: Node) -> Node {
        let shapes = match self.model.summary().and_then(|summary| self.fixed_shapes(summary).ok())
        {
            Some(fixed) => json!(fixed),
            None => json!(self.shapes),
        };
        self.model.declare(node).setting("input_shapes", shapes)
    }
}

fn import_onnx(graph: &Graph, name: &str, onnx: Onnx, program: Program) -> NodeRef {
    let node = Node::new(format!("{name}:import"), "lower-import-onnx", crate::logic::ALL)
        .setting("rewrite", onnx.rewrite)
        .estimate(Estimate { seconds: 2.0, ..Estimate::default() });
    graph.add(program.declare(onnx.declare(node)), move |run| {
        let mut job = Job::default();
        let summary = onnx.model.stage(run, &mut job, "model")?;
        let settings = json!({"shapes": onnx.fixed_shapes(&summary)?, "rewrite": onnx.rewrite});
        let folder =
            program.run(run, job, &settings, (&format!("model/{MODEL_FILE}"), BYTECODE))?;
        run.set_facts(&Form::Onnx)?;
        run.keep(&folder, BYTECODE)
    })
}

fn import_export(
    graph: &Graph,
    name: &str,
    opt: Opt,
    input: Input,
    shapes: &Shapes,
    program: Program,
) -> NodeRef {
    let settings = json!({"shapes": shapes});
    let node = Node::new(format!("{name}:import"), "lower-import-export", crate::logic::ALL)
        .setting("input_shapes", json!(shapes))
        .input("model", &input)
        .digest("tool torch-mlir-opt", opt.tool.digest())
        .estimate(Estimate { seconds: 10.0, ..Estimate::default() });
    graph.add(program.declare(node), move |run| {
        let mut job = Job::default();
        job.input("model.pt2", run.stage(&input)?)?;
        let folder = program.run(run, job, &settings, ("model.pt2", MLIR_FILE))?;
        let text = Staged::Bytes(fs_err::read(folder.path(MLIR_FILE))?);
        let folder = opt.run(run, (MLIR_FILE, text), &[], BYTECODE)?;
        run.set_facts(&Form::Export)?;
        run.keep(&folder, BYTECODE)
    })
}

/// Adds `NAME:import` for MLIR that Build.toml calls `written`.
pub fn import_mlir(graph: &Graph, name: &str, opt: &Opt, input: &Input, written: &str) -> NodeRef {
    let node = Node::new(format!("{name}:import"), "lower-import-mlir", crate::logic::ALL);
    let (opt, input, written) = (opt.clone(), input.clone(), written.to_owned());
    graph.add(node.input("model", &input).tool(&opt.tool), move |run| {
        let staged = run.stage(&input)?;
        let error = match opt.run(run, (MLIR_FILE, staged), &[], BYTECODE) {
            Ok(folder) => {
                let form = Form::of(&opt.keep_and_count(run, &folder)?);
                return run.set_facts(&form);
            }
            Err(error) => error,
        };
        Err(match first_error(run)?.filter(|_| was_rejected(&error)) {
            Some(_) if Dialect::detect(&run.read_input(&input)?) == Dialect::OnnxMlir => {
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
