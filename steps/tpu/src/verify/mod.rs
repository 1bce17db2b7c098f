//! Checks of a finished piece that trust neither the linker nor the cache.
//!
//! Each check is a node that is keyed on the piece's bmodel and on all that it was made from. A
//! check that finds a fault fails, so only passes are ever stored. The reference is the piece's own
//! module: a mistake of the front end, which wrote that module, is not found here.

mod difference;
mod emulator;

use std::fmt;

use anyhow::{Context, Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_exec::Staged;
use mlkiln_graph::{Estimate, Graph, Input, Node, NodeRef};
use mlkiln_toolchain::{Environment, Python};

pub use self::emulator::{Agreement, Emulation};
use crate::bmodel;
use crate::chip::Quantize;
use crate::compile::{estimate, with_module};
use crate::compiler::Compiler;
pub use crate::compiler::Subject;
use crate::logic::VERIFY;
use crate::paths::{BMODEL, file};

/// All that the emulator needs besides the toolchain. It goes by the name of the converters'
/// environment, so that one which the user has chosen serves here too.
pub static PYTHON: Environment = Environment {
    name: "python",
    purpose: "run the chip emulator",
    python: &mlkiln_toolchain::PYTHON_3_10,
    requirements: "numpy==1.24.3\n",
    download: 60_000_000,
    size: 300_000_000,
    packages: &["numpy"],
    omit: &[],
};

/// By which factor an output may be longer or shorter than the reference.
const SCALE_ALLOWANCE: f64 = 1.25;
/// About how many times as long it takes to emulate a piece as to compile it.
const EMULATION_SLOWDOWN: f32 = 20.0;
/// The bytes that the emulator is expected to take besides those for the piece.
const EMULATOR_MEMORY: u64 = 1 << 30;

/// The error of an emulator check whose outputs are too far from the reference.
#[derive(Debug)]
pub struct Inaccurate {
    /// All outputs, the good ones too.
    pub outputs: Vec<Agreement>,
    min_cosine: f64,
}

/// The error of a check that got another bmodel from the compiler.
#[derive(Debug)]
pub struct Differs {
    /// The fields of the bmodel that differ.
    pub fields: Vec<String>,
}

impl Subject {
    /// The `PIECE` in its nodes' ids.
    pub fn name(&self) -> &str {
        &self.piece.name
    }

    /// The id of the node of its bmodel.
    pub fn id(&self) -> String {
        format!("{}/{}:bmodel", self.target, self.name())
    }

    /// The nodes of its template and of its packed weights, unless it is always compiled.
    pub fn linked_from(&self) -> Option<[NodeRef; 2]> {
        self.linked_from
    }

    /// The lowest cosine that its number formats explain.
    pub fn min_cosine(&self) -> f64 {
        match self.piece.deploy.quantize {
            Quantize::F32 | Quantize::Bf16 | Quantize::F16 => 0.99,
            Quantize::W8Bf16 | Quantize::W8F16 => 0.98,
            _ => 0.9,
        }
    }

    /// The node `TARGET/PIECE:STEP`, keyed on the piece's bmodel and on all that it was made from.
    fn node(&self, step: &str, kind: &'static str) -> Result<Node> {
        let node = Node::new(format!("{}/{}:{step}", self.target, self.name()), kind, VERIFY);
        let bmodel = Input::Output(self.bmodel, TreePath::new(BMODEL)?);
        Ok(self.piece.declare(node)?.input("bmodel", &bmodel))
    }
}

impl Compiler {
    /// The pieces of `target` so far, each once, in the order of adding.
    pub fn subjects(&self, target: &str) -> Vec<Subject> {
        let mut subjects = Vec::<Subject>::new();
        let added = self.added.lock();
        for subject in added.iter().filter(|subject| subject.target == target) {
            // A graph that grows as it runs adds a piece again in each pass.
            match subjects.iter_mut().find(|known| known.name() == subject.name()) {
                Some(known) => *known = subject.clone(),
                None => subjects.push(subject.clone()),
            }
        }
        subjects
    }

    /// Adds `TARGET/PIECE:recompile`, which compiles the piece with its real weights, and fails
    /// with [`Differs`] unless that gives the same model.
    pub fn recompile(&self, graph: &Graph, subject: &Subject) -> Result<NodeRef> {
        let Subject { target, piece, .. } = subject;
        let compile = self.backend.compile(target, &piece.deploy, piece.io_config.is_some())?;
        let node = compile.declare(subject.node("recompile", "tpu recompile check")?);
        let node = node.estimate(estimate(piece.elements()));
        let subject = subject.clone();
        Ok(graph.add(node, move |run| {
            run.set_method("compared");
            let workspace = compile.run(run, &subject.piece.load(run)?)?;
            let store = run.store();
            let fresh = bmodel::import(store, &workspace.path(file::BMODEL))?;
            let fields =
                difference::differences(store, run.content(subject.bmodel, BMODEL)?, &fresh)?;
            if !fields.is_empty() {
                bail!(Differs { fields });
            }
            Ok(())
        }))
    }

    /// Adds `TARGET/PIECE:emulate`, whose facts are an [`Emulation`]. It fails with
    /// [`Inaccurate`] if an output is below `min_cosine` or has the wrong scale.
    pub fn emulate(
        &self,
        graph: &Graph,
        subject: &Subject,
        python: &Python,
        (seed, min_cosine): (u64, f64),
    ) -> Result<NodeRef> {
        let compiling = estimate(subject.piece.elements());
        let job = emulator::job(self.tool(), python, &subject.piece.deploy, seed)?;
        let node = subject
            .node("emulate", "tpu emulator check")?
            .setting("seed", seed)
            .setting("min_cosine", min_cosine)
            .job(&job)
            .tool(self.tool())
            .tool(&python.tool)
            .estimate(Estimate {
                seconds: EMULATION_SLOWDOWN * compiling.seconds,
                memory: EMULATOR_MEMORY + compiling.memory,
                ..compiling
            });
        let subject = subject.clone();
        Ok(graph.add(node, move |run| {
            let finished = run.finished();
            let piece = subject.piece.load(finished)?;
            let bmodel = finished.content(subject.bmodel, BMODEL)?;
            if let Some(reason) =
                emulator::obstacle(&piece.deploy, &bmodel::load(run.store(), bmodel)?)
            {
                run.set_method("skipped");
                return run.set_facts(&Emulation::Declined(reason.into()));
            }
            let mut job = with_module(&job, finished.store(), &piece)?;
            job.input(file::BMODEL, Staged::Stored(bmodel.clone()))?;
            let emulation =
                emulator::read(&run.execute(&job).context("the emulator could not run it")?)?;
            run.set_method(match &emulation {
                Emulation::Declined(_) => "skipped",
                Emulation::Ran(outputs)
                    if outputs.iter().any(|o| o.fault(min_cosine).is_some()) =>
                {
                    bail!(Inaccurate { outputs: outputs.clone(), min_cosine })
                }
                Emulation::Ran(_) => "emulated",
            });
            run.set_facts(&emulation)
        }))
    }
}

impl Agreement {
    fn fault(&self, min_cosine: f64) -> Option<String> {
        let Self { name, cosine, scale } = self;
        if *cosine < min_cosine {
            return Some(format!("{name} has cosine {cosine:.4}, below {min_cosine}"));
        }
        let allowed = 1.0 / SCALE_ALLOWANCE..=SCALE_ALLOWANCE;
        (!allowed.contains(scale)).then(|| format!("{name} is {scale:.2} times as large"))
    }
}

impl fmt::Display for Inaccurate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults: Vec<_> =
            self.outputs.iter().filter_map(|output| output.fault(self.min_cosine)).collect();
        write!(f, "the emulator disagrees with the float reference: {}", faults.join("; "))
    }
}

impl fmt::Display for Differs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.fields[..self.fields.len().min(3)].join(", ");
        write!(f, "compiling it again gives another bmodel; they differ in {shown}")?;
        match self.fields.len().saturating_sub(3) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

impl std::error::Error for Inaccurate {}
impl std::error::Error for Differs {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_in_the_right_direction_but_of_the_wrong_size_is_a_fault() {
        let output = |cosine, scale| Agreement { name: "y".into(), cosine, scale };
        assert_eq!(output(0.995, 1.02).fault(0.99), None);
        assert!(output(0.98, 1.0).fault(0.99).unwrap().contains("cosine 0.9800"));
        assert!(output(1.0, 2.0).fault(0.99).unwrap().contains("2.00 times"));
        assert!(output(1.0, 0.5).fault(0.99).is_some());
    }
}
