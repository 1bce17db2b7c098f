//! The node that runs the compiled model, and compares what it gives.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::TreePath;
use mlkiln_codegen::Interface;
use mlkiln_codegen::harness::{INPUTS, OUTPUTS};
use mlkiln_exec::{Command, Job, Staged};
use mlkiln_graph::{Estimate, Input, Node, NodeRef, Run};
use mlkiln_import::{Model, reference, reference_file};
use mlkiln_plan::Planner;
use mlkiln_stablehlo::Tensor;

use crate::compare::compare_beyond;
use crate::compiler::PROGRAM;
use crate::keys::DEFAULT_TOLERANCE;
use crate::npy;
use crate::runner::Runner;

/// A first guess, for a model like ResNet-18.
const ESTIMATE: Estimate = Estimate { seconds: 0.2, memory: 128 << 20, disk: 0 };

const ADVICE: &str = "`check` takes your own `inputs`, `expected` and `tolerance`; \
                      `check = false` delivers the C unchecked";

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
    /// The tolerance, if it is written. Then nothing more is allowed for rounding and ties.
    pub tolerance: Option<f64>,
    /// Whether the target has it without asking.
    pub is_default: bool,
}

/// Where the right outputs come from.
pub enum Expected {
    /// A file for each output, or none if only the module's own checks count.
    Files(Vec<Array>),
    /// A run of the model in onnxruntime or torch. If the check has no inputs, they are drawn from `seed`.
    Reference { seed: u64 },
}

/// Where the check's node finds its arrays.
enum Arrays {
    Files {
        inputs: Vec<Array>,
        expected: Vec<Array>,
    },
    /// Among the outputs of the node that has run the model in this library.
    Reference(NodeRef, &'static str),
}

impl Check {
    /// Adds `NAME:check`, which runs `program`, the compiled `model`, through `runner`.
    pub fn add(
        self,
        planner: &Planner,
        name: &str,
        runner: Option<Runner>,
        model: &Model,
        program: NodeRef,
    ) -> Result<NodeRef> {
        let Self { inputs, expected, tolerance, .. } = self;
        let node = Node::new(format!("{name}:check"), "c check", crate::logic::CHECK)
            .result_of("program", program)
            .setting("tolerance", tolerance.map_or("default".into(), |given| given.to_string()))
            .setting("default tolerance", DEFAULT_TOLERANCE)
            .estimate(ESTIMATE);
        let (job, mut node) = job(planner, runner, node)?;
        let arrays = match expected {
            Expected::Reference { seed } => {
                let files = inputs.into_iter().map(|array| array.file).collect();
                let reference = reference(planner, name, model, files, seed)?;
                node = node.result_of("reference", reference);
                Arrays::Reference(reference, model.reference_name().unwrap_or_default())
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

/// The job that runs the program, and `node` keyed on it.
fn job(planner: &Planner, runner: Option<Runner>, node: Node) -> Result<(Job<'static>, Node)> {
    let mut job = Job::default();
    let (command, node) = match runner {
        Some(runner) => runner.in_job(planner, &mut job, node)?,
        None => (Command::default(), node),
    };
    job.commands.push(command.arg(format!("./{PROGRAM}")));
    // The program keeps its tensors until it ends.
    job.env.insert("ASAN_OPTIONS".into(), "detect_leaks=0".into());
    job.output(OUTPUTS)?;
    let node = node.job(&job);
    Ok((job, node))
}

fn check(
    run: &mut Run<'_>,
    mut job: Job<'_>,
    program: NodeRef,
    arrays: &Arrays,
    tolerance: Option<f64>,
) -> Result<()> {
    let interface: Interface = run.facts(program)?;
    let load = |arrays: &[Array]| load(run, arrays, &interface);
    let (inputs, expected, allowances) = match arrays {
        Arrays::Files { inputs, expected } => (load(inputs)?, load(expected)?, Vec::new()),
        Arrays::Reference(node, library) => {
            let side = |side, count| {
                ensure!(
                    run.content(*node, &reference_file(side, count)).is_err(),
                    "the C has {count} {side}s, and the model more in {library}\n{ADVICE}"
                );
                load(&of_reference(*node, library, side, count)?)
            };
            let outputs = interface.outputs.len();
            let allowances =
                if tolerance.is_none() { side("allowance", outputs)? } else { Vec::new() };
            (side("input", interface.inputs.len())?, side("output", outputs)?, allowances)
        }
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
        let allowance = allowances.get(number).map(|(_, allowance)| allowance);
        let is_exact = allowance.is_some() && !expected.ty().element.is_float();
        let tolerance = tolerance.unwrap_or(if is_exact { 0.0 } else { DEFAULT_TOLERANCE });
        match compare_beyond(got, expected, tolerance, allowance) {
            Ok(error) => worst = worst.max(error),
            Err(error) => bail!("output {number} differs from {name}: {error}\n{ADVICE}"),
        }
    }
    if !expected.is_empty() {
        let beyond = if allowances.is_empty() { "" } else { " beyond rounding" };
        run.note(format_args!("the largest error{beyond} is {worst:.1e}"));
    }
    run.set_facts(&serde_json::json!({ "largest_error": worst }))
}

/// The first `count` arrays of a `side` of `library`'s run in `node`.
fn of_reference(node: NodeRef, library: &str, side: &str, count: usize) -> Result<Vec<Array>> {
    let array = |number| {
        let file = Input::Output(node, TreePath::new(reference_file(side, number))?);
        Ok(Array { name: format!("{library}'s {side} {number}"), file })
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
