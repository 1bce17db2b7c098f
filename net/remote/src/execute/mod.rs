//! Runs jobs on a farm.
//!
//! A job's tools travel in its input tree, so the action's digest covers them and a worker needs
//! nothing but a shell. The farm is told not to cache: mlkiln keeps results itself, and a job that is
//! run again on purpose must really run.

mod inputs;
mod listing;
mod outputs;
mod script;
mod transfers;

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use mlkiln_cache::{CacheKey, Store, TreePath};
use mlkiln_exec::{Attempt, CommandFailed, Ending, Executor, Job, Segment, Tool};
use parking_lot::Mutex;

use self::inputs::{Inputs, Place};
use self::listing::Listing;
use self::script::{FAILED, INPUTS, SCRIPT, TOOLS, WORK};
use self::transfers::Transfers;
use crate::grpc::{Ended, Grpc};
use crate::health::{Health, Purpose};
use crate::proto::api::{self, Action, Platform};
use crate::proto::{ActionResult, Digest, google};

/// The shell's statuses for a program, or a library of it, that is missing or cannot be run.
const CANNOT_RUN: [i32; 2] = [126, 127];

/// The timeouts that an action is sent with, since a farm gives one without any its own, often of a
/// few minutes. A farm refuses what is above its limit, and is then offered the next.
const TIMEOUTS: [Duration; 4] = [
    Duration::from_hours(24),
    Duration::from_hours(3),
    Duration::from_hours(1),
    Duration::from_mins(10),
];

/// How often a job is started again after the farm has lost it or one of its inputs.
const MAX_RESTARTS: usize = 3;

/// A Remote Execution API server, as an executor of jobs.
pub struct Farm {
    server: Arc<Grpc>,
    health: Arc<Health>,
    store: Store,
    platform: Platform,
    tools: Mutex<HashMap<mlkiln_cache::Digest, Arc<Listing>>>,
    transfers: Transfers,
    /// How many of the [`TIMEOUTS`] are above the farm's limit.
    refused_timeouts: AtomicUsize,
}

impl Executor for Farm {
    fn execute(&self, job: &Job<'_>, folder: &Path, attempt: &mut Attempt) -> Result<bool> {
        if !job.tools.iter().all(Tool::is_portable) || !self.health.serves(Purpose::Execute)? {
            return Ok(false);
        }
        let all = || job.outputs.iter().chain(&job.optional_outputs);
        let mut wanted: Vec<_> = all()
            .filter(|path| !all().any(|outer| outer != *path && path.is_within(outer.as_str())))
            .collect();
        wanted.sort();
        wanted.dedup();
        let Some(result) = self.run(job, folder, &wanted, attempt.deadline)? else {
            return Ok(false);
        };
        let Some(log) = self.transfers.request(|| self.transfers.log(&result))? else {
            return Ok(false);
        };
        if result.exit_code == 0 {
            let received = self.transfers.receive(&result, &wanted, folder)?;
            attempt.log.write_all(if received { &log } else { &[] })?;
            return Ok(received);
        }
        let marker = result
            .output_files
            .iter()
            .find(|file| file.path == FAILED)
            .and_then(|file| Digest::from_field(&file.digest));
        let index = marker.and_then(|marker| {
            String::from_utf8(self.transfers.read(&marker).ok()?).ok()?.trim().parse().ok()
        });
        let Some(index) = index.filter(|_| !CANNOT_RUN.contains(&result.exit_code)) else {
            let log = String::from_utf8_lossy(&log);
            let cause: String = log
                .lines()
                .last()
                .unwrap_or("no output")
                .chars()
                .filter(|c| !c.is_control())
                .take(200)
                .collect();
            let fault = format!("has workers that cannot run a job ({cause})");
            return self.health.complain(fault, "running it here instead").map(|()| false);
        };
        attempt.log.write_all(&log)?;
        attempt.ran_remotely = true;
        bail!(failure(job, index, Ending::Exited(result.exit_code)))
    }
}

impl Farm {
    pub fn new(server: Arc<Grpc>, health: Arc<Health>, store: Store, platform: Platform) -> Self {
        let transfers = Transfers::new(server.clone(), health.clone());
        Self {
            server,
            health,
            store,
            platform,
            tools: Mutex::default(),
            transfers,
            refused_timeouts: 0.into(),
        }
    }

    /// Runs a job that does nothing.
    pub fn check(&self) -> Result<&'static str> {
        let folder = self.store.scratch().fresh_path();
        fs_err::create_dir(&folder)?;
        let log = fs_err::File::create(self.store.scratch().fresh_path())?.into_file();
        let deadline = Some(Instant::now() + Duration::from_secs(60));
        let mut attempt = Attempt::new("check", log, deadline);
        let job = Job { commands: vec![mlkiln_exec::Command::new("true")], ..Job::default() };
        self.execute(&job, &folder, &mut attempt).map(|_| "runs commands")
    }

    /// Has the farm run `job`. Gives `None` if it is to run here instead.
    fn run(
        &self,
        job: &Job<'_>,
        folder: &Path,
        wanted: &[&TreePath],
        deadline: Option<Instant>,
    ) -> Result<Option<Box<ActionResult>>> {
        let mut restarts = 0;
        let fault = loop {
            let refusals = self.refused_timeouts.load(Relaxed);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let (timeout, is_users) =
                match left.filter(|left| refusals == 0 || *left < TIMEOUTS[refusals]) {
                    Some(left) => (left, true),
                    None => (TIMEOUTS[refusals], false),
                };
            let (action, inputs) = self.describe(job, folder, wanted, timeout)?;
            if !self.transfers.send(&inputs)? {
                return Ok(None);
            }
            let ended = self.transfers.request(|| self.server.execute(&action, deadline))?;
            mlkiln_exec::check_interrupt()?;
            let shorter = (refusals + 1..TIMEOUTS.len()).find(|&next| TIMEOUTS[next] < timeout);
            match (ended, shorter) {
                (None, _) => return Ok(None),
                (Some(Ended::Ran(result)), _) => return Ok(Some(result)),
                (Some(Ended::OutOfTime), _) if is_users => bail!(failure(job, 0, Ending::TimedOut)),
                (Some(Ended::OutOfTime), _) => {
                    break "ended a job at its own time limit".to_owned();
                }
                (Some(Ended::Refused(_)), Some(next)) => {
                    self.refused_timeouts.fetch_max(next, Relaxed);
                }
                (Some(Ended::Refused(why)), None) => {
                    // The timeout was not the cause.
                    self.refused_timeouts.store(0, Relaxed);
                    break format!("refused a job ({why})");
                }
                (Some(Ended::Unprepared(_) | Ended::Lost), _) if restarts < MAX_RESTARTS => {
                    restarts += 1
                }
                (Some(Ended::Unprepared(why)), _) => break format!("cannot start a job ({why})"),
                (Some(Ended::Lost), _) => break "keeps losing a job".to_owned(),
            }
        };
        self.health.complain(fault, "running it here instead").map(|()| None)
    }

    /// The digest of the action that runs `job`, and all that the farm needs to have for it.
    fn describe(
        &self,
        job: &Job<'_>,
        folder: &Path,
        wanted: &[&TreePath],
        timeout: Duration,
    ) -> Result<(Digest, Inputs)> {
        let mut inputs = Inputs::default();
        // Where the input root is the whole file system, tools still expect a /tmp.
        inputs.add_folder("tmp");
        inputs.add_listing(INPUTS, &Listing::of(folder)?, |path| Place::File(folder.join(path)));
        for tool in &job.tools {
            let place = |path: &TreePath| Place::InTool(tool.clone(), path.clone());
            inputs.add_listing(&format!("{TOOLS}/{}", tool.name()), &*self.listing(tool)?, place);
        }
        for program in &job.programs {
            let path = program.root()?;
            inputs.add_file(
                &format!("{TOOLS}/{}", program.name()),
                listing::describe(&path)?,
                Place::File(path),
            );
        }
        let script = script::script(job)?.into_bytes();
        inputs.add_file(SCRIPT, (Digest::of(&script), false), Place::Bytes(script));

        let outputs = wanted.iter().map(|path| format!("{WORK}/{path}"));
        #[allow(
            deprecated,
            reason = "servers before version 2.2 of the API read the platform here"
        )]
        let command = api::Command {
            arguments: vec!["/bin/sh".to_owned(), SCRIPT.to_owned()],
            output_paths: [FAILED.to_owned()].into_iter().chain(outputs).collect(),
            platform: Some(self.platform.clone()),
            ..api::Command::default()
        };
        let tools = job
            .tools
            .iter()
            .chain(&job.programs)
            .map(|tool| format!("{} {}\n", tool.name(), tool.digest()));
        let action = Action {
            command_digest: Some(inputs.add_message(&command).to_api()),
            input_root_digest: Some(inputs.seal().to_api()),
            timeout: Some(google::protobuf::Duration {
                seconds: timeout.as_secs_f64().ceil().max(1.0) as i64,
                nanos: 0,
            }),
            do_not_cache: true,
            salt: tools.collect::<String>().into_bytes(),
            platform: Some(self.platform.clone()),
        };
        Ok((inputs.add_message(&action), inputs))
    }

    /// What a tool holds. That is a cached result, so the tool is read once ever.
    fn listing(&self, tool: &Tool) -> Result<Arc<Listing>> {
        let mut tools = self.tools.lock();
        if let Some(listing) = tools.get(&tool.digest()) {
            return Ok(listing.clone());
        }
        let listing = self
            .store
            .memo(CacheKey::of("tool listing", &(crate::logic::LISTING, tool.digest())), || {
                Listing::of(&tool.root()?)
            })?;
        Ok(tools.entry(tool.digest()).or_insert(Arc::new(listing)).clone())
    }
}

fn failure(job: &Job<'_>, index: usize, ending: Ending) -> CommandFailed {
    let program = job.commands.get(index).and_then(|command| command.arguments.first()?.0.last());
    let name = match program {
        Some(Segment::Literal(path) | Segment::Tool(path)) => {
            path.rsplit('/').next().unwrap_or_default()
        }
        _ => "the job",
    };
    CommandFailed { program: name.to_owned(), ending }
}
