//! The keys of `[c.NAME]`, and which nodes they ask for.

use anyhow::{Context, Result, bail};
use mlkiln_graph::{Input, NodeRef};
use mlkiln_plan::{Fallback, Kind, Planned, Planner, Setting, Settings, Type};

use crate::check::{Check, DEFAULT_TOLERANCE};
use crate::compiler::Compiler;
use crate::coral::Memories;
use crate::nodes::{self, ELF, LIBRARY, OBJECT, Objects, REPORT};
use crate::{Options, Profile, Weights};

/// The kind `c`.
pub const KIND: Kind = Kind {
    name: "c",
    about: "A model as dependency-free C.",
    keys: KEYS,
    plan,
    commands: crate::commands::COMMANDS,
};

const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "StableHLO or Torch MLIR, an .onnx file, or a .pt2 file.")
        .required(),
    mlkiln_lower::INPUT_SHAPES,
    Setting::new(
        "profile",
        Type::Choice(Profile::NAMES),
        "Plain C99, C with fast kernels, or C for the Coral NPU.",
    )
    .or(Fallback::Text("host")),
    Setting::new(
        "entry",
        Type::Text,
        "The function to compile, if not @main or the only public one.",
    ),
    Setting::new(
        "weights",
        Type::Choice(&["auto", "inline", "blob"]),
        "Whether constants go into the source or a linked blob; auto is a blob above 16 KiB.",
    )
    .or(Fallback::Text("auto")),
    Setting::new(
        "build",
        Type::Choice(&["source", "object", "library", "elf"]),
        "What to deliver besides the source: by default nothing, and for Coral the ELF file.",
    ),
    Setting::new(
        "compiler",
        Type::Text,
        "The C compiler, if not cc or, for Coral, riscv64-unknown-elf-gcc.",
    ),
    Setting::new("flags", Type::List(&Type::Text), "More flags for the C compiler."),
    Setting::new(
        "memory",
        Type::Choice(&["default", "large"]),
        "Which variant of the Coral NPU it must fit.",
    ),
    Setting::new(
        "check",
        Type::Either(&[Type::Flag, Type::Table(CHECK_KEYS)]),
        "Run the compiled model against .npy files; true uses onnxruntime or the module's check.* calls.",
    ),
];

const CHECK_KEYS: &[Setting] = &[
    Setting::new("inputs", Type::List(&Type::Path), "A .npy file for each input."),
    Setting::new("expected", Type::List(&Type::Path), "A .npy file for each output."),
    Setting::new("seed", Type::Integer(0, u32::MAX as u64), "Draws the inputs of an ONNX model."),
    Setting::new(
        "tolerance",
        Type::Float,
        "The most that |got - expected| / (1 + |expected|) may be.",
    )
    .or(Fallback::Float(DEFAULT_TOLERANCE)),
];

/// A target whose source node has been added.
struct Target {
    options: Options,
    memories: Memories,
    source: NodeRef,
}

/// The target's model as StableHLO, with its name for messages.
fn model(planner: &Planner, settings: &Settings) -> Result<(Input, String)> {
    let written = settings.text("model").context("the model is required")?;
    Ok(match mlkiln_lower::to_stablehlo(planner, settings)? {
        given @ Input::Source(_) => (given, written.to_owned()),
        lowered => (lowered, format!("{written} as StableHLO")),
    })
}

impl Target {
    fn add(planner: &Planner, settings: &Settings) -> Result<Self> {
        let profile = settings.text("profile").and_then(Profile::named).unwrap_or(Profile::Host);
        let for_coral =
            [("memory", settings.has("memory")), ("build", settings.text("build") == Some("elf"))];
        if let Some((key, _)) =
            for_coral.into_iter().find(|&(_, used)| used && profile != Profile::Coral)
        {
            let value = settings.text(key).unwrap_or_default();
            let problem =
                settings.problem(key, format_args!("`{key} = \"{value}\"` is for the Coral NPU"));
            bail!(problem.help("set `profile = \"coral\"`, or remove it"));
        }
        let weights = match settings.text("weights") {
            Some("inline") => Weights::Inline,
            Some("blob") => Weights::Blob,
            _ => Weights::Auto,
        };
        let entry = settings.text("entry").map(Into::into);
        let options = Options { entry, weights, ..Options::new(settings.name(), profile) };
        let (memories, (model, shown)) =
            (Memories::named(settings.text("memory")), model(planner, settings)?);
        let source = nodes::source(planner.graph(), model, shown, options.clone(), memories);
        Ok(Self { options, memories, source })
    }

    fn objects(&self, planner: &Planner, settings: &Settings) -> Result<Objects> {
        let compiler = Compiler::find(planner, settings, self.options.profile)?;
        Objects::add(planner.graph(), &self.options, compiler, self.source)
    }
}

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let (target, check) = (Target::add(planner, settings)?, Check::read(planner, settings)?);
    let (graph, name, source, profile) =
        (planner.graph(), settings.name(), target.source, target.options.profile);
    let main = format!("{name}.c");
    let others = graph.view(format!("{name}:source"), source, [], {
        let main = main.clone();
        move |finished| {
            let mut files = finished.record(source)?.outputs.clone();
            files.retain(|path, _| path.as_str() != main);
            Ok(files)
        }
    });
    let planned = Planned::new().add(&main, source, &main)?.add_all(others, None);
    let build =
        settings.text("build").unwrap_or(if profile == Profile::Coral { "elf" } else { "source" });
    if build == "source" && check.is_none() {
        return Ok(planned);
    }
    let objects = target.objects(planner, settings)?;
    let planned = match build {
        "object" => {
            let weights = objects.weights;
            let weights = graph.view(format!("{name}:weights"), weights, [], move |finished| {
                let mut files = finished.record(weights)?.outputs.clone();
                files.retain(|path, _| path.as_str().ends_with(".o"));
                Ok(files)
            });
            planned.add(&format!("{name}.o"), objects.code, OBJECT)?.add_all(weights, None)
        }
        "library" => planned.add(&format!("lib{name}.a"), objects.library(graph), LIBRARY)?,
        "elf" => {
            let elf = objects.elf(graph, target.memories);
            planned.add(&format!("{name}.elf"), elf, ELF)?.add(
                &format!("{name}.{REPORT}"),
                elf,
                REPORT,
            )?
        }
        _ => planned,
    };
    Ok(match check {
        Some(check) => planned.after(check.add(planner, name, profile, objects.program(graph)?)?),
        None => planned,
    })
}

/// Adds the nodes up to the target's executable. That is the node's only output, its facts are the
/// [`Interface`](crate::Interface), and [`execute`](crate::execute) runs it.
pub fn program(planner: &Planner, settings: &Settings) -> Result<NodeRef> {
    Target::add(planner, settings)?.objects(planner, settings)?.program(planner.graph())
}
