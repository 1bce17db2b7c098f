//! The node that runs the compiled model, and compares what it gives.

use anyhow::{Context, Result, ensure};
use mlkiln_cache::TreePath;
use mlkiln_codegen::harness::{INPUTS, OUTPUTS};
use mlkiln_codegen::{Interface, Options, Profile};
use mlkiln_exec::{Command, Job, Staged, Tool};
use mlkiln_graph::{Estimate, Input, Node, NodeRef, Run};
use mlkiln_import::{Model, onnxruntime_reference, reference_file};
use mlkiln_plan::Planner;
use mlkiln_stablehlo::Tensor;

use crate::compare::compare;
use crate::compiler::PROGRAM;
use crate::{coral, npy};

/// A first guess, for a model like ResNet-18.
const ESTIMATE: Estimate = Estimate { seconds: 0.2, memory: 128 << 20, disk: 0 };

/// A `.npy` file.
pub struct Array {
    /// What messages call it.
    pub name: String,
    pub file: Input,
}

/// What to run a model on, and what must come of it besides the module's own checks.
pub struct Check {
    pub inputs: Vec<Array>,
    pub expected: Expected,
    pub tolerance: f64,
}

/// Where the right outputs come from.
pub enum Expected {
    /// A file for each output, or none if only the module's own checks count.
    Files(Vec<Array>),
    /// A run of the ONNX model. If the check has no inputs, they are drawn from `seed`.
    Onnxruntime { seed: u64 },
}

/// Where the check's node finds its arrays.
enum Arrays {
    Files {
        inputs: Vec<Array>,
        expected: Vec<Array>,
    },
    /// Among the outputs of the node that has run onnxruntime.
    Reference(NodeRef),
}

impl Check {
    /// Adds `NAME:check`, which runs `program`, the compiled `model`.
    pub fn add(
        self,
        planner: &Planner,
        options: &Options,
        model: &Model,
        program: NodeRef,
    ) -> Result<NodeRef> {
        let Self { inputs, expected, tolerance } = self;
        let name = &options.name;
        let job = job(planner, options.profile)?;
        let node = Node::new(format!("{name}:check"), "c check", crate::logic::CHECK)
            .result_of("program", program)
            .setting("tolerance", tolerance)
            .job(&job)
            .estimate(ESTIMATE);
        let mut node = job.programs.iter().fold(node, Node::tool);
        let arrays = match expected {
            Expected::Onnxruntime { seed } => {
                let files = inputs.into_iter().map(|array| array.file).collect();
                let reference = onnxruntime_reference(planner, name, model, files, seed)?;
                node = node.result_of("reference", reference);
                Arrays::Reference(reference)
            }
            Expected::Files(expected) => {
                for (role, arrays) in [("input", &inputs), ("expected output", &expected)] {
                    for (number, array) in arrays.iter().enumerate() {
                        node = node.input(format!("{role} {number}"), &array.file);
                    }
                }
                Arrays::Files { inputs, expected }
            }
        };
        Ok(planner
            .graph()
            .add(node, move |run| check(run, job.clone(), program, &arrays, tolerance)))
    }
}

/// The job that runs a program of `profile`: for Coral, under qemu.
fn job(planner: &Planner, profile: Profile) -> Result<Job<'static>> {
    let mut job = Job::default();
    let mut command = Command::default();
    if profile == Profile::Coral {
        let emulator = Tool::program("qemu-riscv32", &coral::emulator()?, planner.files())?;
        command = command.arg(emulator.name());
        job.programs.push(emulator);
    }
    job.commands.push(command.arg(format!("./{PROGRAM}")));
    // The program keeps its tensors until it ends.
    job.env.insert("ASAN_OPTIONS".into(), "detect_leaks=0".into());
    job.output(OUTPUTS)?;
    Ok(job)
}

fn check(
    run: &mut Run<'_>,
    mut job: Job<'_>,
    program: NodeRef,
    arrays: &Arrays,
    tolerance: f64,
) -> Result<()> {
    let interface: Interface = run.facts(program)?;
    let load = |arrays: &[Array]| load(run, arrays, &interface);
    let (inputs, expected) = match arrays {
        Arrays::Files { inputs, expected } => (load(inputs)?, load(expected)?),
        Arrays::Reference(node) => (
            load(&of_reference(*node, "input", interface.inputs.len())?)?,
            load(&of_reference(*node, "output", interface.outputs.len())?)?,
        ),
    };
    ensure!(
        !expected.is_empty() || !interface.checks.is_empty(),
        "there is nothing to check: the module has no `check.*` calls\n\
             write `check = {{ inputs = [\"x.npy\"], expected = [\"y.npy\"] }}`"
    );
    let outputs = interface.outputs.len();
    let given = expected.len();
    ensure!(
        given == 0 || given == outputs,
        "the model has {outputs} outputs, but `expected` names {given}"
    );
    job.input(PROGRAM, Staged::Stored(run.content(program, PROGRAM)?.clone()))?;
    job.input(INPUTS, Staged::Bytes(interface.pack(&inputs)?))?;
    let workspace = run.execute(&job)?;
    let outputs = interface.unpack(&fs_err::read(workspace.path(OUTPUTS))?)?;
    let mut worst = 0.0f64;
    for (number, (got, (name, expected))) in outputs.iter().zip(&expected).enumerate() {
        let error = compare(got, expected, tolerance);
        worst = worst.max(error.with_context(|| format!("output {number} differs from {name}"))?);
    }
    if !expected.is_empty() {
        run.note(format_args!("the largest error is {worst:.1e}"));
    }
    run.set_facts(&serde_json::json!({ "largest_error": worst }))
}

/// The first `count` inputs or outputs, as `side` says, of onnxruntime's run in `node`.
fn of_reference(node: NodeRef, side: &str, count: usize) -> Result<Vec<Array>> {
    let array = |number| {
        let file = Input::Output(node, TreePath::new(reference_file(side, number))?);
        Ok(Array { name: format!("onnxruntime's {side} {number}"), file })
    };
    (0..count).map(array).collect()
}

/// Reads `arrays`, each with its name. One that no tensor of the model could fill is left unread.
fn load(run: &Run<'_>, arrays: &[Array], model: &Interface) -> Result<Vec<(String, Tensor)>> {
    let most = model.tensors().map(|(_, ty)| ty.count()).max().unwrap_or(0);
    let load = |Array { name, file }: &Array| {
        let size = match file {
            Input::Source(source) => source.size(),
            Input::Output(node, path) => run.content(*node, path.as_str())?.size(),
        };
        ensure!(
            size <= npy::largest_file(most),
            "{name} has {size} bytes, but no input or output of the model has over {most} elements"
        );
        let tensor =
            npy::read(&run.read_input(file)?).with_context(|| format!("cannot read {name}"))?;
        Ok((name.clone(), tensor))
    };
    arrays.iter().map(load).collect()
}
