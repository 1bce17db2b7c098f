//! `mlkiln verify`.

mod choice;
mod evict;
mod finding;

use std::time::Instant;

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_exec::{check_interrupt, status};
use mlkiln_graph::{NodeRef, Visit};
use mlkiln_tpu::Compiler;
use mlkiln_tpu::verify::PYTHON;
use serde::Serialize;

use self::choice::{Choice, Chosen};
use self::finding::Finding;
use crate::cli::Global;
use crate::console::{self, count, seconds};
use crate::execution::{Built, Execution};
use crate::exit::{self, Shown};
use crate::project::Project;

#[derive(Args)]
pub struct Arguments {
    /// Targets, or pieces such as smollm2/block_3 and 'smollm2/block_cache_*'. Of a whole target,
    /// the first and the last piece of each kind are checked
    #[arg(value_name = "TARGET", required = true)]
    words: Vec<String>,
    /// Check every piece of a whole target
    #[arg(long)]
    all: bool,
    /// Only compile each piece again and compare, which is quick and needs no Python
    #[arg(long, conflicts_with_all = ["min_cosine", "seed"])]
    no_emulator: bool,
    /// The lowest cosine that passes [default: 0.99; 0.98 for 8-bit and 0.9 for 4-bit weights]
    #[arg(long, value_name = "COSINE", value_parser = parse_cosine)]
    min_cosine: Option<f64>,
    /// The seed of the random inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Remove each piece that fails from the cache, with whatever may have caused the fault
    #[arg(long)]
    evict: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    execution: Execution,
}

#[derive(Serialize)]
struct Answer<'a> {
    ok: bool,
    pieces: &'a [Finding],
    evicted: &'a [String],
}

fn parse_cosine(text: &str) -> Result<f64, &'static str> {
    let cosine = text.parse().ok().filter(|cosine| (0.0..=1.0).contains(cosine));
    cosine.ok_or("expected a number from 0 to 1")
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let began = Instant::now();
    let mut project = Project::open(global)?;
    let choice = Choice::new(&project, &arguments.words, arguments.all)?;
    // What is checked is then what lies in out/, and a graph that grows has all its pieces.
    let mut built = Built::default();
    arguments.execution.build(&mut project, &choice.targets(), began, &mut built)?;
    let compiler = Compiler::of(&project.planner)?;
    let chosen = choice.pieces(&compiler)?;

    let execution = Execution { keep_going: true, ..arguments.execution.clone() };
    let visits = execution.run(&project, &add_checks(&project, &chosen, arguments)?)?.visits;
    check_interrupt()?;
    let find = |piece| Finding::of(piece, &visits, arguments);
    let findings: Vec<_> = chosen.iter().map(find).collect::<Result<_>>()?;

    let faulty = chosen.iter().zip(&findings).filter(|(_, finding)| finding.is_faulty());
    let faulty: Vec<_> = faulty.map(|(piece, _)| piece).collect();
    // Half a pass is not kept, so that a faulty piece is compiled again, with its kernels in sight.
    let halves =
        faulty.iter().flat_map(|piece| [piece.recompiled(&visits), piece.emulated(&visits)]);
    for key in halves.flatten().filter_map(Visit::key) {
        project.store().evict(key)?;
    }
    let evicted = match arguments.evict && !faulty.is_empty() {
        true => evict::evict(&project, &execution, &faulty, &built.visits)?,
        false => Vec::new(),
    };

    let failed = findings.iter().filter(|finding| !finding.ok).count();
    if arguments.json {
        console::answer_json(&Answer { ok: failed == 0, pieces: &findings, evicted: &evicted })?;
    } else {
        finding::print(&findings);
    }
    let pieces = count(findings.len(), "piece");
    if failed == 0 {
        status("Verified", format_args!("{pieces} in {}", seconds(began.elapsed().as_secs_f32())));
        return Ok(());
    }
    let advice = advice(&findings, arguments.evict);
    console::error(format_args!("{failed} of {pieces} did not pass{advice}"));
    bail!(Shown(exit::FAILED))
}

fn add_checks(project: &Project, chosen: &[Chosen], arguments: &Arguments) -> Result<Vec<NodeRef>> {
    let (planner, graph) = (&project.planner, project.planner.graph());
    let (compiler, mut checks) = (Compiler::of(planner)?, Vec::new());
    for Chosen { subject, .. } in chosen {
        checks.push(compiler.recompile(graph, subject)?);
        if !arguments.no_emulator {
            let python = mlkiln_toolchain::python(planner, &PYTHON)?;
            let min_cosine = arguments.min_cosine.unwrap_or(subject.min_cosine());
            checks.push(compiler.emulate(graph, subject, &python, (arguments.seed, min_cosine))?);
        }
    }
    Ok(checks)
}

/// The next steps, each on a line of its own.
fn advice(findings: &[Finding], evicted: bool) -> String {
    let mut lines = Vec::new();
    if findings.iter().any(Finding::is_faulty) {
        lines.push(match evicted {
            true => "out/ still holds the faulty model: build it again, and verify that",
            false => "do not use this model; add --evict to remove what is faulty from the cache",
        });
    }
    if findings.iter().any(|finding| finding.same_as_recompiled == Some(false)) {
        lines.push("if a piece still differs after that, build with `link = false`, and report it");
    } else if findings.iter().any(Finding::is_faulty) {
        lines.push("the compiler gives the same bmodel again, so the model may need more bits");
    }
    lines.iter().map(|line| format!("\n  {line}")).collect()
}
