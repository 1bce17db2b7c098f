//! What a node's work is given, and how it hands back its result.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use mlkiln_cache::{Content, Digest, Record, Source, TreePath};
use mlkiln_exec::{Attempt, Job, Observation, Runner, Workspace, log_tail};
use serde::Serialize;

use crate::node::Undeclared;
use crate::{Finished, Node, NodeId};

/// What a node does when no cache has its result.
pub(crate) type Work<'a> = dyn Fn(&mut Run<'_>) -> Result<()> + 'a;

/// Settles the nodes that a run asks for.
pub(crate) trait Provider {
    /// See [`Run::require`].
    fn require(&self, node: &Node, work: &Work<'_>) -> Result<Arc<Record>>;
}

/// One run of a node. It dereferences to the results of the node's dependencies.
pub struct Run<'a> {
    pub(crate) node: &'a Node,
    pub(crate) finished: &'a Finished,
    pub(crate) runner: &'a Runner,
    pub(crate) provider: &'a dyn Provider,
    pub(crate) attempt: Attempt,
    pub(crate) record: Record,
    pub(crate) reads: BTreeMap<Arc<str>, Option<Digest>>,
    /// The sources behind `reads`, to be verified afterwards.
    pub(crate) read_sources: BTreeMap<Arc<str>, Source>,
    /// Why no later build may use the result.
    pub(crate) not_reusable: Option<String>,
    pub(crate) method: Option<&'static str>,
}

impl Deref for Run<'_> {
    type Target = Finished;

    fn deref(&self) -> &Finished {
        self.finished
    }
}

impl<'a> Run<'a> {
    /// The node's id, for messages. It must not reach the result.
    pub fn id(&self) -> &NodeId {
        &self.node.id
    }

    /// The dependencies' results, for a job that borrows them while it runs.
    pub fn finished(&self) -> &'a Finished {
        self.finished
    }

    /// Runs a job that the node [declared](Node::job). What it prints goes to the node's log.
    /// Nothing is stored until it is [kept](Self::keep).
    pub fn execute(&mut self, job: &Job<'_>) -> Result<Workspace> {
        self.ensure_declared(job)?;
        self.runner.run(job, &mut self.attempt)
    }

    /// Like [`execute`](Self::execute), and also tells what the job used outside its folder.
    pub fn execute_observed(&mut self, job: &Job<'_>) -> (Result<Workspace>, Observation) {
        match self.ensure_declared(job) {
            Ok(()) => self.runner.run_observed(job, &mut self.attempt),
            Err(error) => (Err(error), Observation::Incomplete("it did not start".to_owned())),
        }
    }

    fn ensure_declared(&self, job: &Job<'_>) -> Result<()> {
        ensure!(
            self.node.jobs.contains(&job.digest()),
            "internal error: the node is not keyed on the job that it runs"
        );
        Ok(())
    }

    /// Runs a job, and makes all its outputs the node's.
    pub fn execute_and_keep(&mut self, job: &Job<'_>) -> Result<()> {
        let workspace = self.execute(job)?;
        self.keep_outputs(job, &workspace)
    }

    /// Makes all outputs of a finished job the node's.
    pub fn keep_outputs(&mut self, job: &Job<'_>, workspace: &Workspace) -> Result<()> {
        let optional = job.optional_outputs.iter().filter(|path| workspace.path(path).exists());
        job.outputs.iter().chain(optional).try_for_each(|path| self.keep(workspace, path.as_str()))
    }

    /// Makes the file or folder `path` of a finished job an output, under the same path.
    pub fn keep(&mut self, workspace: &Workspace, path: &str) -> Result<()> {
        let tree = workspace.store(self.store(), &TreePath::new(path)?)?;
        self.record.outputs.extend(tree);
        Ok(())
    }

    /// Adds an output whose sections are already stored, or are sections of a dependency.
    pub fn output(&mut self, path: &str, content: impl Into<Content>) -> Result<()> {
        self.record.outputs.insert(TreePath::new(path)?, content.into());
        Ok(())
    }

    /// Stores `bytes` as an output.
    pub fn output_bytes(&mut self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        let blob = self.store().put(bytes.as_ref())?;
        self.output(path, blob)
    }

    /// Sets the result's facts: a few kilobytes that dependents can read without any blob.
    pub fn set_facts(&mut self, facts: &impl Serialize) -> Result<()> {
        self.record.facts = serde_json::to_value(facts)?;
        Ok(())
    }

    /// Reports that the work read, or looked for, the input `label`. See [`Node::discovers`].
    pub fn depend_on(&mut self, label: &str) -> Result<Option<Source>> {
        let Some(Undeclared::Discovered(resolve)) = &self.node.undeclared else {
            bail!("internal error: the node discovers no sources");
        };
        let source = resolve(label)?;
        self.reads.insert(label.into(), source.as_ref().map(Source::digest));
        self.read_sources.extend(source.clone().map(|source| (label.into(), source)));
        Ok(source)
    }

    /// Reports that the work was seen to use `label` while that had this digest, or was absent. See
    /// [`Node::observed`].
    pub fn note_observed(&mut self, label: &str, digest: Option<Digest>) {
        self.reads.insert(label.into(), digest);
    }

    /// Says that the work may have read more than is known. This build uses the result and warns
    /// with `why`; the next one runs the work again.
    pub fn forbid_reuse(&mut self, why: impl Display) {
        self.not_reusable = Some(why.to_string());
    }

    /// Gives the result of a node that the work has only now found out that it needs, such as a
    /// kernel that a compiler asks for in the middle of a compile.
    ///
    /// `node` is looked up here and in the shared cache. If neither has it with all its files
    /// sound, `work` runs in this node's job slot, once among all threads and processes, and its
    /// result is stored and uploaded. It is reported once in a build for each key, as an
    /// [incidental](crate::Visit::incidental) visit, so give each key an id of its own. A bundle
    /// that holds this node's result holds it too.
    ///
    /// `node` must declare all its inputs, and none may come from another node. As with
    /// [`Node::needs`], this node is *not* keyed on it: this node's own key must decide whatever
    /// the result can change.
    pub fn require(
        &self,
        node: Node,
        work: impl Fn(&mut Run<'_>) -> Result<()>,
    ) -> Result<Arc<Record>> {
        self.provider.require(&node.with_sorted_settings(), &work)
    }

    /// Says in one word how the result was made, such as "linked" or "compiled".
    pub fn set_method(&mut self, method: &'static str) {
        self.method = Some(method);
    }

    /// Tells the person something about the result, on the screen and in the report. It is stored
    /// with the result, and told again whenever that is used.
    pub fn note(&mut self, note: impl Display) {
        self.record.notes.push(note.to_string());
    }

    /// Adds to the node's log.
    pub fn log(&mut self, text: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.attempt.log.write_all(text.as_ref())?)
    }

    /// What the log holds so far.
    pub fn read_log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&log_tail(&self.attempt.log)?).into())
    }

    /// When the node's time is up, for work that waits on something other than a job.
    pub fn deadline(&self) -> Option<Instant> {
        self.attempt.deadline
    }
}
