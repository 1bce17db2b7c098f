//! `check`: running the compiled model, and comparing what it gives.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, Job, Staged, Tool};
use mlkiln_graph::{Input, Node, NodeRef, Run};
use mlkiln_lower::{onnxruntime_reference, reference_file};
use mlkiln_plan::{Planner, Settings};
use mlkiln_stablehlo::Tensor;

use crate::compiler::PROGRAM;
use crate::harness::{INPUTS, OUTPUTS};
use crate::{Interface, Profile, compare, coral, npy};

pub const DEFAULT_TOLERANCE: f64 = 1e-4;

/// A `.npy` file with its name for messages.
type Array = (String, Input);

/// What to run a model on, and what must come of it besides the module's own checks.
pub struct Check {
    values: Values,
    tolerance: f64,
}

enum Values {
    Files {
        inputs: Vec<Array>,
        expected: Vec<Array>,
    },
    /// The node that has run onnxruntime.
    Reference(NodeRef),
}

impl Check {
    /// The target's check, if it has one.
    pub fn read(planner: &Planner, settings: &Settings) -> Result<Option<Self>> {
        let Some(table) = settings.table("check") else {
            if !settings.flag("check") {
                return Ok(None);
            }
            let values = match onnxruntime_reference(planner, settings, Vec::new(), 0)? {
                Some(reference) => Values::Reference(reference),
                None => Values::Files { inputs: Vec::new(), expected: Vec::new() },
            };
            return Ok(Some(Self { values, tolerance: DEFAULT_TOLERANCE }));
        };
        let arrays = |key| -> Result<Vec<_>> {
            let array = |path: &str| Ok((path.to_owned(), planner.input(&table, key, path)?));
            table.texts(key).into_iter().map(array).collect()
        };
        let tolerance = table.float("tolerance").unwrap_or(DEFAULT_TOLERANCE);
        if !(0.0..f64::INFINITY).contains(&tolerance) {
            bail!(table.problem("tolerance", "`tolerance` must be finite and not negative"));
        }
        let (inputs, expected, seed) =
            (arrays("inputs")?, arrays("expected")?, table.integer("seed"));
        let given = inputs.iter().map(|(_, file)| file.clone()).collect();
        let reference = match expected.is_empty() {
            true => onnxruntime_reference(planner, settings, given, seed.unwrap_or(0))?,
            false => None,
        };
        if seed.is_some() && (reference.is_none() || !inputs.is_empty()) {
            let message = "`seed` is for an ONNX model whose check has no `inputs` or `expected`";
            bail!(table.problem("seed", message).help("remove it"));
        }
        let values = reference.map_or(Values::Files { inputs, expected }, Values::Reference);
        Ok(Some(Self { values, tolerance }))
    }

    /// Adds `NAME:check`, which runs `program`.
    pub fn add(
        self,
        planner: &Planner,
        name: &str,
        profile: Profile,
        program: NodeRef,
    ) -> Result<NodeRef> {
        let node = Node::new(format!("{name}:check"), "c check", crate::logic::ALL);
        let mut node = node.result_of("program", program).setting("tolerance", self.tolerance);
        match &self.values {
            Values::Reference(reference) => node = node.result_of("reference", *reference),
            Values::Files { inputs, expected } => {
                for (role, arrays) in [("input", inputs), ("expected output", expected)] {
                    for (number, (_, file)) in arrays.iter().enumerate() {
                        node = node.input(format!("{role} {number}"), file);
                    }
                }
            }
        }
        let mut emulator = Vec::new();
        if profile == Profile::Coral {
            emulator.push(Tool::program("qemu-riscv32", &coral::emulator()?, planner.files())?);
        }
        let node = emulator.iter().fold(node, Node::tool);
        Ok(planner.graph().add(node, move |run| self.run(run, program, &emulator)))
    }

    fn run(&self, run: &mut Run<'_>, program: NodeRef, emulator: &[Tool]) -> Result<()> {
        let interface: Interface = run.facts(program)?;
        let (inputs, expected) = match &self.values {
            Values::Files { inputs, expected } => (load(run, inputs)?, load(run, expected)?),
            Values::Reference(node) => (
                load(run, &of_reference(*node, "input", interface.inputs.len())?)?,
                load(run, &of_reference(*node, "output", interface.outputs.len())?)?,
            ),
        };
        ensure!(
            !expected.is_empty() || !interface.checks.is_empty(),
            "there is nothing to check: the module has no `check.*` calls\n\
             write `check = {{ inputs = [\"x.npy\"], expected = [\"y.npy\"] }}`"
        );
        let (outputs, given) = (interface.outputs.len(), expected.len());
        ensure!(
            given == 0 || given == outputs,
            "the model has {outputs} outputs, but `expected` names {given}"
        );
        let arguments =
            emulator.iter().map(|tool| tool.name().into()).chain([format!("./{PROGRAM}").into()]);
        let commands = vec![Command { arguments: arguments.collect(), folder: None }];
        let mut job = Job { commands, programs: emulator.to_vec(), ..Job::default() };
        job.env.insert("ASAN_OPTIONS".into(), "detect_leaks=0".into());
        job.input(PROGRAM, Staged::Stored(run.content(program, PROGRAM)?.clone()))?;
        job.input(INPUTS, Staged::Bytes(interface.pack(&inputs)?))?.output(OUTPUTS)?;
        let workspace = run.execute(&job)?;
        let outputs = interface.unpack(&fs_err::read(workspace.path(OUTPUTS))?)?;
        let mut worst = 0.0f64;
        for (number, (got, (name, expected))) in outputs.iter().zip(&expected).enumerate() {
            let error = compare(got, expected, self.tolerance);
            worst =
                worst.max(error.with_context(|| format!("output {number} differs from {name}"))?);
        }
        if !expected.is_empty() {
            run.note(format_args!("the largest error is {worst:.1e}"));
        }
        run.set_facts(&serde_json::json!({ "largest_error": worst }))
    }
}

fn of_reference(node: NodeRef, side: &str, count: usize) -> Result<Vec<Array>> {
    let array = |number| {
        let path = TreePath::new(reference_file(side, number))?;
        Ok((format!("onnxruntime's {side} {number}"), Input::Output(node, path)))
    };
    (0..count).map(array).collect()
}

fn load(run: &Run<'_>, arrays: &[Array]) -> Result<Vec<(String, Tensor)>> {
    let load = |(name, file): &Array| {
        let tensor =
            npy::read(&run.read_input(file)?).with_context(|| format!("cannot read {name}"))?;
        Ok((name.clone(), tensor))
    };
    arrays.iter().map(load).collect()
}
