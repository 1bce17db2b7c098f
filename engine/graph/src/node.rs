//! What a piece of work declares about itself.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use mlkiln_cache::{Digest, Source, TreePath};
use mlkiln_exec::{Job, Tool};
use mlkiln_logic::Logic;

use crate::{NodeId, NodeRef};

/// The guess for a command of which nothing is known, until a run of it has been timed.
const UNKNOWN_COMMAND_SECONDS: f32 = 1.0;

/// A file or folder that work can read.
#[derive(Clone, Debug)]
pub enum Input {
    /// A user's file, or a slice of one.
    Source(Source),
    /// The file or folder with this path among a node's outputs.
    Output(NodeRef, TreePath),
}

/// What a run is expected to take. Recorded runs replace the time and the memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// Wall time, which orders the work.
    pub seconds: f32,
    /// Peak memory in bytes, which limits what runs beside it.
    pub memory: u64,
    /// Bytes that must be free in the cache's file system for it to start.
    pub disk: u64,
}

#[derive(Clone)]
pub(crate) enum Dependency {
    Input(Input),
    Result(NodeRef),
    Facts(NodeRef),
    /// A digest, or an absence, and the file to check afterwards.
    Fixed(Option<Digest>, Option<Source>),
}

impl Dependency {
    fn producer(&self) -> Option<NodeRef> {
        match self {
            Self::Input(Input::Output(node, _)) | Self::Result(node) | Self::Facts(node) => {
                Some(*node)
            }
            Self::Input(Input::Source(_)) | Self::Fixed(..) => None,
        }
    }
}

/// Finds what the label of an undeclared input stands for at present. `None` is an absence.
pub(crate) type Resolve<T> = Box<dyn Fn(&str) -> Result<Option<T>> + Send + Sync>;

/// The two kinds of input that a node knows only once it has run.
///
/// | | Discovered | Observed |
/// |---|---|---|
/// | They are | parts of the project's inputs, such as tensors | files of the machine, by the thousand |
/// | In the key, and so in the manifest | yes | no; they are checked beside the key |
/// | Results that differ only in them | serve side by side, as for two fine-tunes | take turns, as before and after `pip install` |
/// | A hit reads | a memo, and a record for each list that is tried | one record |
pub(crate) enum Undeclared {
    /// See [`Node::discovers`].
    Discovered(Resolve<Source>),
    /// See [`Node::observed`].
    Observed(Resolve<Digest>),
}

/// Everything that decides a result: the code or job that makes it, its settings and its inputs.
///
/// Settings and labels enter the key, so they must not hold target names or absolute paths. A
/// label also appears in explanations, as in "LABEL changed".
pub struct Node {
    pub(crate) id: NodeId,
    pub(crate) kind: &'static str,
    pub(crate) logic: Option<Digest>,
    /// The digests of the jobs that its work may run.
    pub(crate) jobs: Vec<Digest>,
    pub(crate) settings: Vec<(Arc<str>, Arc<str>)>,
    pub(crate) inputs: Vec<(Arc<str>, Dependency)>,
    /// The nodes behind `inputs`.
    pub(crate) producers: Vec<NodeRef>,
    pub(crate) needs: Vec<NodeRef>,
    pub(crate) undeclared: Option<Undeclared>,
    pub(crate) estimate: Estimate,
    /// For a node that [runs in every build](Self::uncached): whether it has run in this one.
    pub(crate) has_run: Option<AtomicBool>,
}

impl Node {
    /// A node of `kind` whose result is shaped by the Rust code that `logic` identifies.
    pub fn new(id: impl Into<NodeId>, kind: &'static str, logic: Logic) -> Self {
        let logic = Some(Digest::of_value("logic", &logic));
        Self { logic, estimate: Estimate::default(), ..Self::without_logic(id, kind) }
    }

    /// A node of `kind` whose result is what its [job](Self::job) leaves, and no more. None of
    /// mlkiln's code is in its key, so no upgrade of mlkiln makes it run again.
    pub fn without_logic(id: impl Into<NodeId>, kind: &'static str) -> Self {
        Self {
            id: id.into(),
            kind,
            logic: None,
            jobs: Vec::new(),
            settings: Vec::new(),
            inputs: Vec::new(),
            producers: Vec::new(),
            needs: Vec::new(),
            undeclared: None,
            has_run: None,
            estimate: Estimate { seconds: UNKNOWN_COMMAND_SECONDS, ..Estimate::default() },
        }
    }

    /// Keys the node on `job` as [data](Job::digest), and lets its work run that job. The work adds the
    /// files that the job reads, which the node must be keyed on too.
    pub fn job(mut self, job: &Job<'_>) -> Self {
        self.jobs.push(job.digest());
        if self.estimate.seconds == 0.0 {
            self.estimate.seconds = UNKNOWN_COMMAND_SECONDS;
        }
        self
    }

    /// Keys the node on further code of mlkiln, such as that of a node which it [needs](Self::needs).
    pub fn logic(self, label: impl Into<Arc<str>>, logic: Logic) -> Self {
        self.digest(label, Digest::of_value("logic", &logic))
    }

    /// Keys the node on a setting that the work really uses.
    pub fn setting(mut self, name: impl Into<Arc<str>>, value: impl Display) -> Self {
        self.settings.push((name.into(), value.to_string().into()));
        self
    }

    /// Keys the node on a file or folder.
    pub fn input(self, label: impl Into<Arc<str>>, input: &Input) -> Self {
        self.with(label, Dependency::Input(input.clone()))
    }

    /// Keys the node on a source's bytes alone, without its file's mode.
    pub fn source(self, label: impl Into<Arc<str>>, source: &Source) -> Self {
        self.with(label, Dependency::Fixed(Some(source.digest()), Some(source.clone())))
    }

    /// Keys the node on the absence of something that it looked for.
    pub fn absent(self, label: impl Into<Arc<str>>) -> Self {
        self.with(label, Dependency::Fixed(None, None))
    }

    /// Keys the node on something that is known only by its digest.
    pub fn digest(self, label: impl Into<Arc<str>>, digest: Digest) -> Self {
        self.with(label, Dependency::Fixed(Some(digest), None))
    }

    /// Keys the node on a tool's content.
    pub fn tool(self, tool: &Tool) -> Self {
        let dependency = Dependency::Fixed(Some(tool.digest()), tool.source().cloned());
        self.with(format!("tool {}", tool.name()), dependency)
    }

    /// Keys the node on all outputs and facts of `node`.
    pub fn result_of(self, label: impl Into<Arc<str>>, node: NodeRef) -> Self {
        self.with(label, Dependency::Result(node))
    }

    /// Keys the node on the facts of `node`, but not on its outputs.
    pub fn facts_of(self, label: impl Into<Arc<str>>, node: NodeRef) -> Self {
        self.with(label, Dependency::Facts(node))
    }

    /// Lets the node read the result of `node` *without* being keyed on it. `node` is built only if this
    /// one has to run. That is right only for a result that cannot change this one's.
    pub fn needs(mut self, node: NodeRef) -> Self {
        self.needs.push(node);
        self
    }

    /// Keys the node on the sources that its work [turns out to read](crate::Run::depend_on), such as
    /// some tensors of a checkpoint. `resolve` gives the present source for a label, or `None` if
    /// there is no such thing.
    pub fn discovers(
        mut self,
        resolve: impl Fn(&str) -> Result<Option<Source>> + Send + Sync + 'static,
    ) -> Self {
        self.undeclared = Some(Undeclared::Discovered(Box::new(resolve)));
        self
    }

    /// Has the node's result used only while all that its run [was seen to use](crate::Run::note_observed)
    /// on the machine is unchanged. None of that enters the key or a manifest. `resolve` gives the
    /// present digest for a label, which is one line. The work must check by itself that nothing
    /// changed while it ran.
    pub fn observed(
        mut self,
        resolve: impl Fn(&str) -> Result<Option<Digest>> + Send + Sync + 'static,
    ) -> Self {
        self.undeclared = Some(Undeclared::Observed(Box::new(resolve)));
        self
    }

    /// Makes the work run once in every build that reaches the node, for its effects elsewhere. Its
    /// result stays on this machine, and what it reports to have read does not count.
    pub fn uncached(self) -> Self {
        let has_run = Some(AtomicBool::new(false));
        Self { has_run, undeclared: None, ..self }.setting("cache", false)
    }

    /// Whether the node is [uncached](Self::uncached), and has yet to run in this build.
    pub(crate) fn must_run(&self) -> bool {
        self.has_run.as_ref().is_some_and(|has_run| !has_run.load(Ordering::Relaxed))
    }

    /// Says what a run should take. It is in no key. Without an estimate, a node that runs a job
    /// counts as one second, and any other as no time.
    pub fn estimate(self, estimate: Estimate) -> Self {
        Self { estimate, ..self }
    }

    /// The order in which settings were declared is in no key.
    pub(crate) fn with_sorted_settings(mut self) -> Self {
        self.settings.sort();
        self
    }

    fn with(mut self, label: impl Into<Arc<str>>, dependency: Dependency) -> Self {
        self.producers.extend(dependency.producer());
        self.inputs.push((label.into(), dependency));
        self
    }

    /// The ids of the nodes that it is keyed on, with the inputs' labels, then of those it needs.
    pub(crate) fn edges(
        &self,
        id_of: impl Fn(NodeRef) -> Option<NodeId>,
    ) -> Vec<(Option<Arc<str>>, NodeId)> {
        let keyed = self.inputs.iter().filter_map(|(label, dependency)| {
            let id = id_of(dependency.producer()?)?;
            Some((Some(label.clone()), id))
        });
        keyed.chain(self.needs.iter().filter_map(|&need| Some((None, id_of(need)?)))).collect()
    }

    /// The inputs that no other node makes, and that are present.
    pub(crate) fn source_digests(&self) -> impl Iterator<Item = (&Arc<str>, Digest)> {
        self.inputs.iter().filter_map(|(label, dependency)| match dependency {
            Dependency::Input(Input::Source(source)) => Some((label, source.digest_with_mode())),
            Dependency::Fixed(digest, _) => Some((label, (*digest)?)),
            _ => None,
        })
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.inputs.iter().filter_map(|(_, dependency)| match dependency {
            Dependency::Input(Input::Source(source)) => Some(source),
            Dependency::Fixed(_, source) => source.as_ref(),
            _ => None,
        })
    }
}
