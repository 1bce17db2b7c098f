//! `mlkiln convert`: `llm_convert.py`'s command line and output folder, through the cache.

mod layout;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::Args;
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, check_interrupt};
use mlkiln_graph::{Graph, Input, Node, NodeRef};
use mlkiln_llm::{Location, Options, PROVEN_VERSION, Summary, converter_for, main_output};
use mlkiln_plan::{Planner, Problem, Settings};

use self::layout::Layout;
use crate::cli::Global;
use crate::console::answer;
use crate::execution::{Built, Execution};
use crate::llm_flags::{self, Flags, model_name, target_name};
use crate::report::TargetReport;
use crate::summary::summarise;

/// What `model_tool --info` says of the bmodel.
const LOG: &str = "model.log";

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten, next_help_heading = "Not in llm_convert.py")]
    execution: Execution,
    /// Write what was done to FILE as JSON, also if the conversion fails
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    if arguments.flags.show_version {
        answer(format_args!("mlkiln {}, tpu_mlir {PROVEN_VERSION}", env!("CARGO_PKG_VERSION")));
        return Ok(());
    }
    let (began, mut built) = (Instant::now(), Built::default());
    let result = convert(global, arguments, began, &mut built);
    super::build::report(arguments.report.as_deref(), result, began, &built)
}

fn convert(
    global: &Global,
    arguments: &Arguments,
    began: Instant,
    built: &mut Built,
) -> Result<()> {
    let (flags, root) = (&arguments.flags, llm_flags::root(global)?);
    let model_name = model_name(&root, flags.keys.model()?);
    if flags.keys.get("seq_length").is_none() {
        bail!(Problem::new("no sequence length is given").help("give one with -s (--seq_length)"));
    }
    let target = target_name(&model_name);
    let mut project = flags.keys.project(global, &root, &target)?;
    let settings = &project.planner.file().targets()[0].settings;
    let options = Options::read(settings)?;
    let asked = settings.text("quantize").unwrap_or_default();
    let out_dir = flags
        .out_dir
        .clone()
        .unwrap_or_else(|| format!("./{model_name}_{}_{asked}", options.chip).into());
    if flags.dry_run {
        return dry_run(&project.planner, settings, &options, &out_dir);
    }
    check_out_dir(&root.join(&out_dir), &project.planner.file().resolve(&options.model))?;

    built.targets.insert(target.clone(), TargetReport::default());
    project.plan_all(&[0])?;
    let (planner, graph) = (&project.planner, project.planner.graph());
    let plan = planner.plan_of(0).context("the target has been planned")?;
    let layout =
        Arc::new(Layout::new(root.join(&out_dir), &model_name, &options, &plan.provenance)?);
    let (outputs, main) = (plan.root, TreePath::new(main_output(&target, &options).0)?);
    let has_log = !options.only_mlir && !options.is_pipeline();
    let log = has_log
        .then(|| add_log(planner, &target, Input::Output(outputs, main.clone())))
        .transpose()?;
    let all = graph.view(format!("{target}:folder"), outputs, log, move |done| {
        let mut tree = done.record(outputs)?.outputs.clone();
        tree.extend(
            log.map(|log| done.record(log))
                .transpose()?
                .into_iter()
                .flat_map(|log| log.outputs.clone()),
        );
        Ok(tree)
    });
    let mut goals = if flags.debug { add_pieces(graph, &layout) } else { Vec::new() };
    let written = Arc::new(Mutex::new(Vec::new()));
    let list = written.clone();
    goals.push(graph.goal(format!("{target}:deliver"), all, move |done| {
        let paths = layout.deliver(done.store(), &done.record(all)?.outputs, &main)?;
        *list.lock().expect("no panic holds the lock") = paths;
        Ok(())
    }));

    let execution = Execution {
        keep_failed: arguments.execution.keep_failed || flags.debug,
        ..arguments.execution
    };
    let outcome = execution.run(&project, &goals)?;
    let ok = goals.iter().all(|goal| outcome.reached.contains_key(goal));
    let paths = written.lock().expect("no panic holds the lock");
    let outputs = paths.iter().map(|path| out_dir.join(path).display().to_string()).collect();
    built.targets.insert(target, TargetReport { ok, outputs, error: None });
    built.visits = outcome.visits;
    check_interrupt()?;
    project.remember_digests();
    if let Err(error) = crate::budget::enforce(project.store(), crate::budget::chosen(None)?) {
        mlkiln_exec::warn(format_args!("cannot clean up the cache: {error:#}"));
    }
    summarise(built, began)
}

/// Outputs within the model would become a part of its `config/` the next time.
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

/// Adds `TARGET:info`, whose output is [`LOG`].
fn add_log(planner: &Planner, target: &str, bmodel: Input) -> Result<NodeRef> {
    let tool = mlkiln_toolchain::tpu_mlir(planner)?.tool;
    let node = Node::new(format!("{target}:info"), "bmodel info", mlkiln_tpu::logic::ALL)
        .input("the bmodel", &bmodel)
        .tool(&tool);
    Ok(planner.graph().add(node, move |run| {
        let mut job = mlkiln_tpu::toolchain_job(&tool);
        job.local_only = true;
        job.commands
            .push(Command::new("sh").args(["-c", "model_tool --info model.bmodel > model.log"]));
        job.input("model.bmodel", run.stage(&bmodel)?)?.output(LOG)?;
        run.execute_and_keep(&job)
    }))
}

/// For `--debug`: a goal for each piece's module and bmodel.
fn add_pieces(graph: &Graph, layout: &Arc<Layout>) -> Vec<NodeRef> {
    let goal = |(id, node): (mlkiln_graph::NodeId, NodeRef)| {
        let (piece, step) = (
            id.piece()?.to_owned(),
            id.step().filter(|step| ["mlir", "bmodel"].contains(step))?.to_owned(),
        );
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

/// Prints what upstream prints, so that scripts which read it go on working.
fn dry_run(
    planner: &Planner,
    settings: &Settings,
    options: &Options,
    out_dir: &Path,
) -> Result<()> {
    let location = Location::find(planner, settings, &options.model)?;
    let family = Summary::read(planner, &location, &options.model)?.family;
    let converter = converter_for(settings, &family, options.max_pixels)?;
    let [width, height] = options.max_pixels.unwrap_or(converter.max_pixels);
    let text = |key| settings.text(key).unwrap_or_default().to_owned();
    let number = |key| settings.integer(key).unwrap_or_default().to_string();
    let truth = |value: bool| if value { "True" } else { "False" }.to_owned();
    let prompt = if options.use_history_kv {
        options.chunk_length.to_string()
    } else {
        number("max_input_length")
    };
    answer("=== llm_convert dry-run ===");
    for (name, value) in [
        ("model_path", options.model.clone()),
        ("model_type", family),
        ("out_dir", out_dir.display().to_string()),
        ("chip", options.chip.to_string()),
        ("quantize", text("quantize")),
        ("seq_length", number("seq_length")),
        ("max_input_length", prompt),
        ("max_shape", format!("[{width}, {height}]")),
        ("max_pixels", (width * height).to_string()),
        ("num_device", number("num_device")),
        ("distribute_strategy", text("distribute_strategy")),
        ("num_core", number("num_core")),
        ("batch", number("batch")),
        ("dynamic", truth(options.dynamic || converter.always_dynamic)),
        ("embedding_disk", truth(options.embedding_disk)),
        ("do_sample", truth(options.do_sample)),
        ("use_history_kv", truth(options.use_history_kv)),
        ("lora_max_rank", number("lora_max_rank")),
        ("symmetric", truth(options.symmetric)),
    ] {
        answer(format_args!("  {name:22} = {value}"));
    }
    answer(format_args!("  converter             = llm.{0}.{0}", converter.class));
    Ok(())
}
