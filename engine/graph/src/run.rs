//! What a node's work is given, and how it hands back its result.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlkiln_cache::{Content, Record, Source, TreePath};
use mlkiln_exec::{Attempt, Job, Runner, Workspace};
use serde::Serialize;

use crate::{Finished, Node, NodeId};

/// What a node does when no cache has its result.
pub(crate) type Work<'a> = dyn Fn(&mut Run<'_>) -> Result<()> + 'a;

/// Settles the nodes that a run asks for.
pub(crate) trait Provider {
    /// See [`Run::require`].
    fn require(&self, node: &Node, work: &Work<'_>) -> Result<Arc<Record>>;
    /// See [`Run::cached`].
    fn cached(&self, node: &Node) -> Result<Option<Arc<Record>>>;
}

/// One run of a node. It dereferences to the results of the node's dependencies.
pub struct Run<'a> {
    pub(crate) node: &'a Node,
    pub(crate) finished: &'a Finished,
    pub(crate) runner: &'a Runner,
    pub(crate) provider: &'a dyn Provider,
    pub(crate) attempt: Attempt,
    pub(crate) record: Record,
    pub(crate) reads: BTreeMap<Arc<str>, Option<Source>>,
    pub(crate) method: Option<&'static str>,
    pub(crate) notes: Vec<String>,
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
        ensure!(
            self.node.jobs.contains(&job.digest()),
            "internal error: the node is not keyed on the job that it runs"
        );
        self.runner.run(job, &mut self.attempt)
    }

    /// Runs a job, and makes all its outputs the node's.
    pub fn execute_and_keep(&mut self, job: &Job<'_>) -> Result<()> {
        let workspace = self.execute(job)?;
        let optional = job.optional_outputs.iter().filter(|path| workspace.path(path).exists());
        job.outputs.iter().chain(optional).try_for_each(|path| self.keep(&workspace, path.as_str()))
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
        let resolve = self.node.resolver.as_ref().context("the node discovers no inputs")?;
        let source = resolve(label)?;
        self.reads.insert(label.into(), source.clone());
        Ok(source)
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
    /// `node` must not depend on other nodes or [discover](Node::discovers) inputs. As with
    /// [`Node::needs`], this node is *not* keyed on it: this node's own key must decide whatever
    /// the result can change.
    pub fn require(
        &self,
        node: Node,
        work: impl Fn(&mut Run<'_>) -> Result<()>,
    ) -> Result<Arc<Record>> {
        self.provider.require(&node.with_sorted_settings(), &work)
    }

    /// Like [`require`](Self::require), but gives `None` where that would run the work.
    pub fn cached(&self, node: Node) -> Result<Option<Arc<Record>>> {
        self.provider.cached(&node.with_sorted_settings())
    }

    /// Says in one word how the result was made, such as "linked" or "compiled".
    pub fn set_method(&mut self, method: &'static str) {
        self.method = Some(method);
    }

    /// Tells the person something about this run, on the screen and in the report.
    pub fn note(&mut self, note: impl Display) {
        self.notes.push(note.to_string());
    }

    /// Adds to the node's log.
    pub fn log(&mut self, text: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.attempt.log.write_all(text.as_ref())?)
    }

    /// What the log holds so far.
    pub fn read_log(&self) -> Result<String> {
        log_tail(&self.attempt.log).map(|log| String::from_utf8_lossy(&log).into())
    }

    /// When the node's time is up, for work that waits on something other than a job.
    pub fn deadline(&self) -> Option<Instant> {
        self.attempt.deadline
    }
}

/// The end of a node's log: as much as is kept.
pub(crate) fn log_tail(log: &File) -> Result<Vec<u8>> {
    const MAX_LOG: u64 = 4 << 20;
    let size = log.metadata()?.len();
    let mut tail = vec![0; size.min(MAX_LOG) as usize];
    log.read_exact_at(&mut tail, size.saturating_sub(MAX_LOG))?;
    Ok(tail)
}
