//! The nodes from a module to its source, objects, library and programs.
//!
//! The object is keyed on the source and the header alone, so new weights only pass through
//! `:source`, `:weights` and the links.

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, Job, Staged};
use mlkiln_graph::{Graph, Input, Node, NodeRef, Run};
use mlkiln_stablehlo::Diagnostics;

use crate::compiler::{Compiler, HARNESS, PROGRAM};
use crate::coral::{self, Memories};
use crate::{Interface, Options, Profile, generate};

pub const OBJECT: &str = "model.o";
/// The compiler's account of each function's stack, beside the object.
const FRAMES: &str = "model.su";
pub const LIBRARY: &str = "model.a";
pub const ELF: &str = "model.elf";
pub const REPORT: &str = "memory.json";

/// Adds `NAME:source`, whose facts are the [`Interface`]. `shown` is the model's name in messages.
pub fn source(
    graph: &Graph,
    model: Input,
    shown: String,
    options: Options,
    memories: Memories,
) -> NodeRef {
    let mut node = Node::new(format!("{}:source", options.name), "c source", crate::logic::ALL)
        .input("model", &model)
        .setting("name", &options.name)
        .setting("profile", options.profile)
        .setting("weights", format!("{:?}", options.weights).to_lowercase())
        .setting("entry", options.entry.as_deref().unwrap_or_default());
    if options.profile == Profile::Coral {
        node = node.setting("memory", memories.name);
    }
    graph.add(node, move |run| {
        let generated = generate(run.read_input(&model)?, &options).map_err(|error| match error
            .downcast()
        {
            Ok(Diagnostics { list, .. }) => Diagnostics { file: Some(shown.clone()), list }.into(),
            Err(other) => other,
        })?;
        if options.profile == Profile::Coral {
            memories.admit(&generated.interface)?;
        }
        generated.files.iter().try_for_each(|(name, bytes)| run.output_bytes(name, bytes))?;
        run.set_facts(&generated.interface)
    })
}

/// A target's compiled parts.
#[derive(Clone)]
pub struct Objects {
    options: Options,
    compiler: Compiler,
    source: NodeRef,
    /// `NAME:object`.
    pub code: NodeRef,
    /// `NAME:weights`, or the source if there is no blob.
    pub weights: NodeRef,
}

fn stored(run: &Run<'_>, node: NodeRef, path: &str) -> Result<Staged<'static>> {
    Ok(Staged::Stored(run.content(node, path)?.clone()))
}

/// Adds a node that compiles the first of `files` of `source` to `object`.
fn compile(
    graph: &Graph,
    id: String,
    compiler: &Compiler,
    source: NodeRef,
    files: [String; 2],
    object: String,
) -> Result<NodeRef> {
    let mut node =
        compiler.declare(Node::new(id, "c object", crate::logic::ALL)).setting("object", &object);
    for file in &files {
        node = node.input(&**file, &Input::Output(source, TreePath::new(file)?));
    }
    let compiler = compiler.clone();
    Ok(graph.add(node, move |run| {
        let mut job = compiler.job();
        let measure = files[0].ends_with(".c").then_some("-fstack-usage");
        job.commands.push(compiler.command().args(measure).args([
            "-c",
            &format!("./{}", files[0]),
            "-o",
            &object,
        ]));
        for file in &files {
            job.input(file, stored(run, source, file)?)?;
        }
        job.output(&object)?.optional_outputs.push(TreePath::new(FRAMES)?);
        run.execute_and_keep(&job)
    }))
}

impl Objects {
    pub fn add(
        graph: &Graph,
        options: &Options,
        compiler: Compiler,
        source: NodeRef,
    ) -> Result<Self> {
        let (name, symbol) = (&options.name, options.symbol());
        let files = ["c", "h"].map(|ending| format!("{name}.{ending}"));
        let code =
            compile(graph, format!("{name}:object"), &compiler, source, files, OBJECT.into())?;
        let (id, assembler) = (format!("{name}:weights"), compiler.clone());
        let weights = graph.then(id.clone(), [source], move |graph, finished| {
            let files = ["S", "bin"].map(|ending| format!("{symbol}_weights.{ending}"));
            match finished.content(source, &files[1]) {
                Ok(_) => compile(
                    graph,
                    id.clone(),
                    &assembler,
                    source,
                    files,
                    format!("{symbol}_weights.o"),
                ),
                Err(_) => Ok(source),
            }
        });
        Ok(Self { options: options.clone(), compiler, source, code, weights })
    }

    /// Adds a node whose `work` gets a job that holds the objects, and their names.
    fn link(
        &self,
        graph: &Graph,
        node: Node,
        work: impl Fn(&Self, &mut Run<'_>, Job<'static>, Vec<String>) -> Result<()>
        + Send
        + Sync
        + 'static,
    ) -> NodeRef {
        let node = self
            .compiler
            .declare(node)
            .result_of("object", self.code)
            .result_of("weights", self.weights);
        let objects = self.clone();
        graph.add(node, move |run| {
            let (mut job, mut names) = (objects.compiler.job(), vec![OBJECT.to_owned()]);
            job.input(OBJECT, stored(run, objects.code, OBJECT)?)?;
            let weights = format!("{}_weights.o", objects.options.symbol());
            if let Ok(staged) = stored(run, objects.weights, &weights) {
                job.input(&weights, staged)?;
                names.push(weights);
            }
            work(&objects, run, job, names)
        })
    }

    fn node(&self, step: &str, kind: &'static str) -> Node {
        Node::new(format!("{}:{step}", self.options.name), kind, crate::logic::ALL)
    }

    pub fn library(&self, graph: &Graph) -> NodeRef {
        self.link(graph, self.node("library", "c library"), |_, run, mut job, objects| {
            job.commands.push(Command::new("ar").args(["rcsD", LIBRARY]).args(objects));
            run.execute_and_keep(job.output(LIBRARY)?)
        })
    }

    /// The program for the chip, with the report of its memory.
    pub fn elf(&self, graph: &Graph, memories: Memories) -> NodeRef {
        let node = self.node("elf", "c elf").setting("memory", memories.name);
        self.link(graph, node, move |this, run, mut job, objects| {
            job.input("start.S", Staged::Bytes(coral::START.into()))?;
            job.input("coral.ld", Staged::Bytes(memories.linker_script().into()))?.output(ELF)?;
            // A temporary object's name would reach the symbol table.
            job.commands.push(this.compiler.command().args(["-c", "start.S", "-o", "start.o"]));
            let link = this.compiler.command().args([
                "-T",
                "coral.ld",
                "-Wl,--no-check-sections",
                "-o",
                ELF,
                "start.o",
            ]);
            job.commands.push(link.args(objects));
            let workspace = run.execute(&job)?;
            let frames = String::from_utf8_lossy(&run.read(this.code, FRAMES)?).into_owned();
            let report = memories.measure(&fs_err::read(workspace.path(ELF))?, &frames)?;
            run.note(&report);
            run.output_bytes(REPORT, serde_json::to_string_pretty(&report)? + "\n")?;
            run.keep(&workspace, ELF)
        })
    }

    /// The model inside the harness. Its facts are the [`Interface`].
    pub fn program(&self, graph: &Graph) -> Result<NodeRef> {
        let header = format!("{}.h", self.options.name);
        let node = self.node("program", "c program").facts_of("interface", self.source);
        let node = node.input("header", &Input::Output(self.source, TreePath::new(&header)?));
        Ok(self.link(graph, node, move |this, run, mut job, objects| {
            let interface: Interface = run.facts(this.source)?;
            job.input(HARNESS, Staged::Bytes(interface.harness().into()))?;
            job.input(&header, stored(run, this.source, &header)?)?.output(PROGRAM)?;
            let link = this.compiler.command().args(["-o", PROGRAM, HARNESS]).args(objects);
            job.commands.push(link.args(interface.profile.program_flags().iter().copied()));
            run.set_facts(&interface)?;
            run.execute_and_keep(&job)
        }))
    }
}
