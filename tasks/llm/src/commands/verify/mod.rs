//! `mlkiln verify`: compiles pieces again and runs them on the emulator, and says which are faulty.

mod arguments;
mod choice;
mod evict;
mod finding;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_exec::check_interrupt;
use mlkiln_graph::{NodeRef, Visit};
use mlkiln_plan::Planner;
use mlkiln_plan::commands::{Host, OnFailure, Project, Selected, TargetCommand, count};
use mlkiln_tpu::Compiler;
use mlkiln_tpu::verify::PYTHON;
use serde::Serialize;

use self::arguments::Arguments;
use self::choice::{Choice, Chosen};
use self::finding::Finding;

pub const COMMAND: TargetCommand = TargetCommand { flags: Arguments::augment_args, run };

#[derive(Serialize)]
struct Answer<'a> {
    ok: bool,
    pieces: &'a [Finding],
    evicted: &'a [String],
}

fn run(
    host: &dyn Host,
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
) -> Result<()> {
    let arguments = &Arguments::from_arg_matches(given)?;
    let choice = Choice::new(project.planner().file(), selected, arguments.all)?;
    // Building first makes out/ hold the model that is checked. It also adds the pieces that
    // planning alone cannot know.
    let built = project.build(&choice.targets())?;
    let planner = project.planner();
    let compiler = Compiler::of(planner)?;
    let chosen = choice.pieces(&compiler)?;

    let checks = add_checks(planner, &chosen, arguments)?;
    let visits = project.run(&checks, OnFailure { keep_going: true, keep_folder: false })?.visits;
    check_interrupt()?;
    let find = |piece| Finding::of(host, piece, &visits, arguments);
    let findings: Vec<_> = chosen.iter().map(find).collect::<Result<_>>()?;

    let faulty = chosen.iter().zip(&findings).filter(|(_, finding)| finding.is_faulty());
    let faulty: Vec<_> = faulty.map(|(piece, _)| piece).collect();
    // If a faulty piece passed one of its two checks, that pass is forgotten. The next `verify` then
    // compiles the piece again, and so learns which kernels `--evict` has to remove.
    let checks =
        faulty.iter().flat_map(|piece| [piece.recompiled(&visits), piece.emulated(&visits)]);
    for key in checks.flatten().filter_map(Visit::key) {
        planner.store().evict(key)?;
    }
    let evicted = match arguments.evict && !faulty.is_empty() {
        true => evict::evict(project, &faulty, &built, &visits)?,
        false => Vec::new(),
    };

    let failed = findings.iter().filter(|finding| !finding.ok).count();
    if arguments.json {
        host.answer_json(&Answer { ok: failed == 0, pieces: &findings, evicted: &evicted })?;
    } else {
        finding::print(host, &findings);
    }
    let pieces = count(findings.len(), "piece");
    ensure!(failed == 0, "{failed} of {pieces} did not pass{}", advice(&findings, arguments.evict));
    host.finished("Verified", &pieces);
    Ok(())
}

/// Adds the nodes that check each chosen piece.
fn add_checks(planner: &Planner, chosen: &[Chosen], arguments: &Arguments) -> Result<Vec<NodeRef>> {
    let graph = planner.graph();
    let compiler = Compiler::of(planner)?;
    let mut checks = Vec::new();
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
