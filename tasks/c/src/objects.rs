//! The nodes from generated C to its objects, library and programs.
//!
//! The object is keyed on the source and the header alone, so new weights only pass through
//! `:source`, `:weights` and the links. Each job is also observed, for what no compiler tells of:
//! its programs' shared libraries, and what the scripts around it do.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_codegen::{Interface, Options, Profile, harness};
use mlkiln_exec::{Command, Job, Staged};
use mlkiln_graph::{Estimate, Graph, Input, Node, NodeRef, Run};
use mlkiln_observe::{Machine, execute_unconfined};
use mlkiln_plan::Planner;

use crate::compiler::{CORAL_ON_HOST_FLAGS, Compiler, HARNESS, Identity, PROGRAM, program_flags};
use crate::coral::{self, Memories};
use crate::logic::COMPILE;

/// The output of `NAME:object`.
pub const OBJECT: &str = "model.o";
/// The compiler's account of each function's stack, beside the object.
const FRAMES: &str = "model.su";
/// The output of `NAME:library`.
pub const LIBRARY: &str = "model.a";
/// The output of `NAME:shared`.
pub const SHARED: &str = "model.so";
/// The main output of `NAME:elf`.
pub const ELF: &str = "model.elf";
/// The output of `NAME:elf` that says how much memory the program takes.
pub const REPORT: &str = "memory.json";

/// A first guess at compiling a model like ResNet-18.
const COMPILING: Estimate = Estimate { seconds: 3.0, memory: 256 << 20, disk: 0 };
/// A first guess at assembling or linking, which mostly copy the weights.
const COPYING: Estimate = Estimate { seconds: 0.2, memory: 128 << 20, disk: 0 };

const ELF_FLAGS: [&str; 6] = ["-T", "coral.ld", "-Wl,--no-check-sections", "-o", ELF, "start.o"];

/// A target's compiled parts.
#[derive(Clone)]
pub struct Objects {
    /// What the ids of its nodes start with.
    prefix: String,
    options: Options,
    compiler: Compiler,
    /// What the compiler runs and reads when it makes an object.
    compiling: Arc<Identity>,
    machine: Arc<Machine>,
    source: NodeRef,
    /// `NAME:object`.
    pub code: NodeRef,
    /// `NAME:weights`, or the source if there is no blob.
    pub weights: NodeRef,
}

/// A link's node and job before it is known whether the weights have an object of their own. The
/// names of the objects are added to its last command.
struct Link {
    node: Node,
    job: Job<'static>,
    /// The arguments that follow the objects.
    last_flags: &'static [&'static str],
}

impl Objects {
    /// Adds `PREFIX:object` and `PREFIX:weights` for the outputs of `source`.
    pub fn add(
        planner: &Planner,
        prefix: String,
        options: &Options,
        compiler: Compiler,
        source: NodeRef,
    ) -> Result<Self> {
        let graph = planner.graph();
        let machine = Machine::of(planner)?;
        let name = &options.name;
        let arguments = ["-fstack-usage", "-c", "probe.c", "probe.S"];
        let compiling = compiler.identify(planner, &arguments, options.profile.system_headers())?;

        let node = Node::new(format!("{prefix}:object"), "c object", COMPILE).estimate(COMPILING);
        let files = ["c", "h"].map(|ending| format!("{name}.{ending}"));
        let code = compile(graph, node, &compiling, &machine, source, files, OBJECT)?;

        let id = format!("{prefix}:weights");
        let stem = options.weights_stem();
        let assembling = compiling.clone();
        let observing = machine.clone();
        let weights = graph.then(id.clone(), [source], move |graph, finished| {
            let files = ["S", "bin"].map(|ending| format!("{stem}.{ending}"));
            if finished.content(source, &files[1]).is_err() {
                return Ok(source);
            }
            let node = Node::new(id.clone(), "c object", COMPILE).estimate(COPYING);
            compile(graph, node, &assembling, &observing, source, files, &format!("{stem}.o"))
        });
        let options = options.clone();
        Ok(Self { prefix, options, compiler, compiling, machine, source, code, weights })
    }

    /// Adds `NAME:library`.
    pub fn library(&self, planner: &Planner) -> Result<NodeRef> {
        let archiver = self.compiler.archiver(planner)?;
        let prepare = move |node: Node| {
            let commands = vec![Command::new("ar").args(["rcsD", LIBRARY])];
            let mut job = Job { commands, programs: vec![(*archiver).clone()], ..Job::default() };
            job.output(LIBRARY)?;
            Ok(Link { node: node.tool(&archiver), job, last_flags: &[] })
        };
        Ok(self.link(planner.graph(), "library", "c library", prepare, |run, job, machine| {
            execute_and_keep(run, &job, machine)
        }))
    }

    /// Adds `NAME:shared`.
    pub fn shared(&self, planner: &Planner) -> Result<NodeRef> {
        let linking = self.compiler.identify(planner, &["-shared", "probe.c", "-lm"], &[])?;
        let identity = linking.clone();
        let soname = format!("-soname=lib{}.so", self.options.name);
        let prepare = move |node: Node| {
            let mut job = linking.job();
            let arguments = ["-shared", "-Xlinker", &soname, "-o", SHARED];
            job.output(SHARED)?.commands.push(linking.command().args(arguments));
            Ok(Link { node: linking.declare(node), job, last_flags: &["-lm"] })
        };
        Ok(self.link(planner.graph(), "shared", "c library", prepare, move |run, job, machine| {
            execute_and_keep(run, &job, machine)?;
            identity.ensure_complete()
        }))
    }

    /// Adds `NAME:elf`: the program for the Coral NPU, with the report of its memory.
    pub fn elf(&self, planner: &Planner, memories: Memories) -> Result<NodeRef> {
        let linking = self.compiler.identify(planner, &ELF_FLAGS, &[])?;
        let identities = [self.compiling.clone(), linking];
        let [assembling, linking] = identities.clone();
        let prepare = move |node: Node| {
            let mut job = linking.job();
            assembling.add_tools(&mut job);
            // A temporary object's name would reach the symbol table.
            job.commands.push(linking.command().args(["-c", "start.S", "-o", "start.o"]));
            job.commands.push(linking.command().args(ELF_FLAGS));
            job.input("start.S", Staged::Script(coral::START))?.output(ELF)?;
            let node = node.digest("the assembler", assembling.digest());
            let node = linking.declare(node).setting("memory", memories.name);
            Ok(Link { node, job, last_flags: &[] })
        };
        let code = self.code;
        Ok(self.link(planner.graph(), "elf", "c elf", prepare, move |run, mut job, machine| {
            job.input("coral.ld", Staged::Bytes(memories.linker_script().into()))?;
            let workspace = execute_unconfined(run, &job, machine)?;
            identities.iter().try_for_each(|identity| identity.ensure_complete())?;
            let frames = String::from_utf8_lossy(&run.read(code, FRAMES)?).into_owned();
            let report = memories.measure(&fs_err::read(workspace.path(ELF))?, &frames)?;
            run.note(&report);
            run.output_bytes(REPORT, serde_json::to_string_pretty(&report)? + "\n")?;
            run.keep(&workspace, ELF)
        }))
    }

    /// Adds `NAME:program`: the model inside the harness. Its facts are the [`Interface`].
    pub fn program(&self, planner: &Planner) -> Result<NodeRef> {
        let profile = self.options.profile;
        self.program_with(planner, program_flags(profile), harness::system_headers(profile))
    }

    /// Like [`program`](Self::program), for objects that [the host's compiler](Compiler::of_host)
    /// made.
    pub fn program_on_host(&self, planner: &Planner) -> Result<NodeRef> {
        if self.options.profile != Profile::Coral {
            return self.program(planner);
        }
        self.program_with(planner, CORAL_ON_HOST_FLAGS, harness::system_headers(Profile::Portable))
    }

    fn program_with(
        &self,
        planner: &Planner,
        last_flags: &'static [&'static str],
        headers: &[&str],
    ) -> Result<NodeRef> {
        let arguments = [&["-o", PROGRAM, "probe.c"], last_flags].concat();
        let linking = self.compiler.identify(planner, &arguments, headers)?;
        let source = self.source;
        let header_name = format!("{}.h", self.options.name);
        let header = Input::Output(source, TreePath::new(&header_name)?);
        let prepare = {
            let linking = linking.clone();
            let header = header.clone();
            move |node: Node| {
                let mut job = linking.job();
                job.output(PROGRAM)?
                    .commands
                    .push(linking.command().args(["-o", PROGRAM, HARNESS]));
                let node = node.facts_of("interface", source).input("header", &header);
                Ok(Link { node: linking.declare(node), job, last_flags })
            }
        };
        Ok(self.link(
            planner.graph(),
            "program",
            "c program",
            prepare,
            move |run, mut job, machine| {
                let interface: Interface = run.facts(source)?;
                job.input(HARNESS, Staged::Bytes(interface.harness().into()))?;
                job.input(&header_name, run.stage(&header)?)?;
                run.set_facts(&interface)?;
                execute_and_keep(run, &job, machine)?;
                linking.ensure_complete()
            },
        ))
    }

    /// Adds `NAME:STEP` once the source shows which objects there are. `work` gets the job that
    /// `prepare` made, with the objects in its folder and in its last command.
    fn link(
        &self,
        graph: &Graph,
        step: &str,
        kind: &'static str,
        prepare: impl Fn(Node) -> Result<Link> + Send + Sync + 'static,
        work: impl Fn(&mut Run<'_>, Job<'static>, &Machine) -> Result<()>
        + Clone
        + Send
        + Sync
        + 'static,
    ) -> NodeRef {
        let id = format!("{}:{step}", self.prefix);
        let stem = self.options.weights_stem();
        let Self { source, code, weights, .. } = *self;
        let machine = self.machine.clone();
        graph.then(id.clone(), [source], move |graph, finished| {
            let Link { node, mut job, last_flags } = prepare(Node::new(id.clone(), kind, COMPILE))?;
            let mut node = node.result_of("object", code).estimate(COPYING);
            let mut objects = vec![(code, OBJECT.to_owned())];
            if finished.content(source, &format!("{stem}.bin")).is_ok() {
                node = node.result_of("weights", weights);
                objects.push((weights, format!("{stem}.o")));
            }
            let names = objects.iter().map(|(_, name)| name.as_str());
            let link = job.commands.pop().unwrap_or_default();
            job.commands.push(link.args(names).args(last_flags.iter().copied()));
            let work = work.clone();
            let machine = machine.clone();
            let node = mlkiln_observe::declare(node.job(&job), &job, &machine);
            Ok(graph.add(node, move |run| {
                let mut job = job.clone();
                for (producer, name) in &objects {
                    job.input(name, Staged::Stored(run.content(*producer, name)?.clone()))?;
                }
                work(run, job, &machine)
            }))
        })
    }
}

/// Adds `node`, which compiles the first of `files` to `object`. Both are outputs of `source`, and
/// the first includes the second.
fn compile(
    graph: &Graph,
    node: Node,
    compiler: &Arc<Identity>,
    machine: &Arc<Machine>,
    source: NodeRef,
    files: [String; 2],
    object: &str,
) -> Result<NodeRef> {
    let measure = files[0].ends_with(".c").then_some("-fstack-usage");
    let arguments = ["-c", &format!("./{}", files[0]), "-o", object];
    let mut job = compiler.job();
    job.commands.push(compiler.command().args(measure).args(arguments));
    job.output(object)?.optional_outputs.push(TreePath::new(FRAMES)?);
    let mut node = mlkiln_observe::declare(compiler.declare(node).job(&job), &job, machine);
    for file in &files {
        node = node.input(&**file, &Input::Output(source, TreePath::new(file)?));
    }
    let compiler = compiler.clone();
    let machine = machine.clone();
    Ok(graph.add(node, move |run| {
        let mut job = job.clone();
        for file in &files {
            job.input(file, Staged::Stored(run.content(source, file)?.clone()))?;
        }
        execute_and_keep(run, &job, &machine)?;
        compiler.ensure_complete()
    }))
}

fn execute_and_keep(run: &mut Run<'_>, job: &Job<'_>, machine: &Machine) -> Result<()> {
    let workspace = execute_unconfined(run, job, machine)?;
    run.keep_outputs(job, &workspace)
}
