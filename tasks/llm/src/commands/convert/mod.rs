//! `mlkiln convert`: `llm_convert.py`'s command line and output folder, through the cache.

mod dry_run;
mod layout;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_cache::TreePath;
use mlkiln_exec::Command;
use mlkiln_graph::{Graph, Input, Node, NodeRef};
use mlkiln_plan::commands::{Delivery, Host, ModelCommand, OnFailure};
use mlkiln_plan::{PROVENANCE, Planner, Problem};

use self::layout::Layout;
use super::flags::{Flags, in_flags, model_name, target_name};
use crate::assemble::main_output;
use crate::options::Options;
use crate::route::PROVEN_VERSION;

pub const COMMAND: ModelCommand = ModelCommand {
    flags: Flags::augment_args,
    run: |host, given| run(host, given).map_err(in_flags),
};

/// The file that holds what `model_tool --info` says of the bmodel.
const LOG: &str = "model.log";
/// The index of the only target in the project that the flags describe.
const TARGET: usize = 0;

fn run(host: &dyn Host, given: &ArgMatches) -> Result<()> {
    let mut flags = Flags::from_arg_matches(given)?;
    // `llm_convert.py` builds for any program, and scripts that call it have no flag to say so.
    flags.keys.set_default("runtime", "own");
    if flags.show_version {
        let version = env!("CARGO_PKG_VERSION");
        host.answer(&format_args!("mlkiln {version}, tpu_mlir {PROVEN_VERSION}"));
        return Ok(());
    }
    let root = host.folder()?;
    let model_name = model_name(&root, flags.keys.model()?);
    if flags.keys.get("seq_length").is_none() {
        bail!(Problem::new("no sequence length is given").help("give one with -s (--seq_length)"));
    }
    let target = target_name(&model_name);
    let mut project = flags.keys.project(host, &target)?;
    let settings = &project.planner().file().targets()[TARGET].settings;
    let options = Options::read(settings)?;
    let quantize = settings.text("quantize").unwrap_or_default();
    let default_out_dir = || format!("./{model_name}_{}_{quantize}", options.chip).into();
    let out_dir = flags.out_dir.clone().unwrap_or_else(default_out_dir);
    if flags.dry_run {
        return dry_run::print(host, project.planner(), settings, &options, &out_dir);
    }
    check_out_dir(&root.join(&out_dir), &project.planner().file().resolve(&options.model))?;

    project.plan(TARGET)?;
    let planner = project.planner();
    let graph = planner.graph();
    let plan = planner.plan_of(TARGET).context("the target has been planned")?;
    let decided = match plan.pieces_after {
        Some(pieces) => serde_json::from_value(project.reach(pieces)?.facts[PROVENANCE].clone())?,
        None => plan.provenance.clone(),
    };
    let layout = Arc::new(Layout::new(root.join(&out_dir), &model_name, &options, &decided)?);
    let main = TreePath::new(main_output(&target, &options).0)?;
    let has_log = !options.only_mlir && !options.is_pipeline();
    let files = if has_log { with_log(planner, &target, plan.root, &main)? } else { plan.root };
    let mut goals = if flags.debug { add_pieces(graph, &layout) } else { Vec::new() };
    let written = Arc::new(OnceLock::new());
    goals.push(graph.goal(format!("{target}:deliver"), files, {
        let written = written.clone();
        move |done| {
            let names = layout.deliver(done.store(), &done.record(files)?.outputs, &main)?;
            written.get_or_init(|| names);
            Ok(())
        }
    }));

    let outcome = project.run(&goals, OnFailure { keep_folder: flags.debug, keep_going: false })?;
    let names = written.get().into_iter().flatten();
    project.conclude(Delivery {
        target: TARGET,
        is_complete: goals.iter().all(|goal| outcome.reached.contains_key(goal)),
        outputs: names.map(|name| out_dir.join(name).display().to_string()).collect(),
        visits: outcome.visits,
    })
}

/// Refuses an output folder that is a file, or that lies within the model, whose own files
/// the outputs could replace.
fn check_out_dir(out_dir: &Path, model: &Path) -> Result<()> {
    let (found, existing) = out_dir
        .ancestors()
        .find_map(|folder| Some((folder, folder.canonicalize().ok()?)))
        .context("no folder above --out_dir exists")?;
    let problem = if !existing.is_dir() {
        format!("{} is not a folder", found.display())
    } else if model.canonicalize().is_ok_and(|model| {
        existing.starts_with(&model)
            || out_dir.join("config").canonicalize().is_ok_and(|config| config == model)
    }) {
        format!("the outputs in {} would mix with the model's own files", out_dir.display())
    } else {
        return Ok(());
    };
    bail!(Problem::new(problem).help("choose another folder with -o"))
}

/// The outputs of `built` together with [`LOG`], which describes the `bmodel` among them.
fn with_log(planner: &Planner, target: &str, built: NodeRef, bmodel: &TreePath) -> Result<NodeRef> {
    let tool = mlkiln_toolchain::tpu_mlir(planner)?.tool;
    let mut job = mlkiln_tpu::toolchain_job(&tool);
    job.local_only = true;
    job.commands
        .push(Command::new("sh").args(["-c", "model_tool --info model.bmodel > model.log"]));
    job.output(LOG)?;
    let bmodel = Input::Output(built, bmodel.clone());
    let node = Node::without_logic(format!("{target}:info"), "bmodel info")
        .job(&job)
        .input("the bmodel", &bmodel)
        .tool(&tool);
    let log = planner.graph().add(node, move |run| {
        let mut job = job.clone();
        job.input("model.bmodel", run.stage(&bmodel)?)?;
        run.execute_and_keep(&job)
    });
    Ok(planner.graph().view(format!("{target}:folder"), built, [log], move |done| {
        let mut files = done.record(built)?.outputs.clone();
        files.extend(done.record(log)?.outputs.clone());
        Ok(files)
    }))
}

/// For `--debug`: a goal for each piece's module and bmodel.
fn add_pieces(graph: &Graph, layout: &Arc<Layout>) -> Vec<NodeRef> {
    let goal = |(id, node): (mlkiln_graph::NodeId, NodeRef)| {
        let piece = id.piece()?.to_owned();
        let step = id.step().filter(|step| ["mlir", "bmodel"].contains(step))?.to_owned();
        let layout = layout.clone();
        Some(graph.goal(format!("{id}-deliver"), node, move |done| {
            let outputs = done.record(node)?.outputs.iter();
            let mut files =
                outputs.filter(|(path, _)| path.as_str().ends_with(&format!(".{step}")));
            files.try_for_each(|(_, content)| {
                layout.deliver_piece(done.store(), &piece, &step, content)
            })
        }))
    };
    graph.ids().into_iter().filter_map(goal).collect()
}
