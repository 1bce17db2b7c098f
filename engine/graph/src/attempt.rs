//! One run of a node's work, from the check for disk space to the stored result.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use mlkiln_cache::{CacheKey, Cost, Record, Store, write_atomically};
use mlkiln_exec::{Attempt, check_interrupt, log_tail};

use crate::history::file_name;
use crate::run::{Provider, Work};
use crate::{Description, Failure, Finished, Node, Options, Run, Status, Visit, lookup, observed};

/// A node that is about to run.
pub(crate) struct Task<'a> {
    pub(crate) node: &'a Node,
    pub(crate) work: &'a Work<'a>,
    /// The node's description, without its undeclared inputs.
    pub(crate) declared: &'a Description,
    pub(crate) finished: &'a Finished,
    /// The seconds of the nodes that it is the first to need.
    pub(crate) helper_seconds: f32,
}

/// Runs the work, stores its result if it succeeds, and writes what happened into `visit`.
pub(crate) fn run(
    task: &Task<'_>,
    options: &Options<'_>,
    provider: &dyn Provider,
    visit: &mut Visit,
) {
    let &Task { node, work, declared, finished, helper_seconds } = task;
    let kept = options.keep_failed_in.as_ref().map(|folder| folder.join(file_name(&node.id)));
    let log_path = options.history.log_of(&node.id);
    let attempt = start(node, finished.store(), options)
        .map(|attempt| Attempt { keep_failed_in: kept.clone(), ..attempt });
    let mut log = Vec::new();
    let stored = attempt.and_then(|attempt| {
        let mut run = Run {
            node,
            finished,
            runner: options.runner,
            provider,
            attempt,
            record: Record::default(),
            reads: BTreeMap::new(),
            method: None,
            read_sources: BTreeMap::new(),
            not_reusable: None,
        };
        let started = Instant::now();
        let worked = without_panic(|| work(&mut run));
        log = log_tail(&run.attempt.log).unwrap_or_default();
        visit.method = run.method;
        visit.remote = run.attempt.ran_remotely;
        visit.notes.extend_from_slice(&run.record.notes);
        worked?;
        run.record.unconfined = run.attempt.ran_unconfined;
        run.record.cost = Cost {
            seconds: started.elapsed().as_secs_f32(),
            helper_seconds,
            peak_memory: run.attempt.peak_memory,
        };
        store(run, declared, &log)
    });
    match stored {
        Ok((keyed, record)) => {
            let _ = std::fs::remove_file(log_path);
            visit.status = Status::Ran;
            visit.keyed = Some(keyed);
            visit.record = Some(Arc::new(record));
        }
        Err(error) => {
            let written = write_atomically(&log_path, &log).is_ok() && !log.is_empty();
            let kept = kept.filter(|folder| folder.exists());
            visit.status = Status::Failed;
            visit.failure = Some(Failure { error, log: written.then_some(log_path), kept });
        }
    }
}

fn start(node: &Node, store: &Store, options: &Options<'_>) -> Result<Attempt> {
    check_interrupt()?;
    mlkiln_cache::ensure_space(store.folder(), node.estimate.disk)?;
    let path = store.scratch().fresh_path();
    let log = fs_err::File::options().read(true).append(true).create(true).open(&path)?.into_file();
    fs_err::remove_file(path)?;
    let timeout = options.timeouts.get(node.id.target()).copied().or(options.timeout);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    Ok(Attempt::new(node.id.as_str(), log, deadline))
}

fn store(
    run: Run<'_>,
    declared: &Description,
    log: &[u8],
) -> Result<((CacheKey, Description), Record)> {
    let Run { node, finished, mut record, reads, read_sources, not_reusable, .. } = run;
    check_interrupt()?;
    node.sources().try_for_each(|source| source.check_unchanged())?;
    // Discovered inputs were read by some other program, so nothing has verified them yet.
    read_sources.values().try_for_each(|source| source.copy_to(&mut std::io::sink()))?;
    let mut folders = record.outputs.keys().flat_map(|path| path.folders());
    let clash = folders.find(|folder| record.outputs.contains_key(*folder));
    ensure!(clash.is_none(), "`{}` is both an output and a folder", clash.unwrap_or_default());
    drop(folders);
    if !log.is_empty() {
        record.log = Some(finished.store().put(log)?);
    }
    if let Some(has_run) = &node.has_run {
        finished.store().put_local_record(declared.key(), &record)?;
        has_run.store(true, Ordering::Relaxed);
        return Ok(((declared.key(), declared.clone()), record));
    }
    if let Some(why) = not_reusable {
        mlkiln_exec::warn(format_args!("{} will run again in the next build: {why}", node.id));
        return Ok((observed::file_unfindable(finished.store(), declared, &why, &record)?, record));
    }
    let reads = reads.into_iter().collect();
    let description = lookup::publish(finished.store(), node, declared, reads, &record)?;
    Ok(((description.key(), description), record))
}

/// Turns a panic into the failure of one node, so that the rest of the build is kept.
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("mlkiln panicked, as shown above; please report that bug")))
}
