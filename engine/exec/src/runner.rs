//! Runs a job: on the remote executor if there is one and it will, else here.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Scratch, Store, free_space, private_temp_dir};
use parking_lot::Mutex;

use crate::observe::Trace;
use crate::sandbox::Sandbox;
use crate::secrets::Masker;
use crate::supervisor::Supervisor;
use crate::tool::find_on;
use crate::{
    Command, CommandFailed, Job, Observation, Workspace, is_shell_safe, observing_available, repro,
    sandbox_available, secrets, umask,
};

/// With fewer bytes free than this, a command's failure is put down to the disk.
const NEARLY_NO_SPACE: u64 = 64 << 10;

/// Runs jobs on another machine.
pub trait Executor: Send + Sync {
    /// Runs `job`, whose inputs are in `folder`, and puts its outputs there and what it printed in
    /// the log. Gives `false`, with the folder as it was, to have the job run here instead. A
    /// command that fails is a [`CommandFailed`].
    fn execute(&self, job: &Job<'_>, folder: &Path, attempt: &mut Attempt) -> Result<bool>;
}

/// The circumstances of one node's jobs, and what they used.
#[derive(Debug)]
pub struct Attempt {
    /// The id of the node, under which the console shows what its commands print.
    pub node: String,
    /// Takes both output streams.
    pub log: File,
    /// When commands are killed.
    pub deadline: Option<Instant>,
    /// Where to keep the folder of a job that fails, with a script that repeats it.
    pub keep_failed_in: Option<PathBuf>,
    /// The largest resident size so far, in bytes.
    pub peak_memory: u64,
    /// Whether a job ran on the remote executor.
    pub ran_remotely: bool,
    /// Whether a job ran here without the sandbox.
    pub ran_unconfined: bool,
}

impl Attempt {
    /// An attempt of `node` in which nothing has run yet, and which keeps no failed job's folder.
    pub fn new(node: impl Into<String>, log: File, deadline: Option<Instant>) -> Self {
        Self {
            node: node.into(),
            log,
            deadline,
            keep_failed_in: None,
            peak_memory: 0,
            ran_remotely: false,
            ran_unconfined: false,
        }
    }
}

/// Runs jobs.
pub struct Runner {
    store: Store,
    /// Confines local jobs to their folder, their tools and the system's folders.
    pub sandbox: bool,
    /// Gets the first chance at each job.
    pub executor: Option<Arc<dyn Executor>>,
    safe_scratch: Mutex<Option<Arc<Scratch>>>,
}

impl Runner {
    /// A runner without sandbox or executor.
    pub fn new(store: Store) -> Self {
        Self { store, sandbox: false, executor: None, safe_scratch: Mutex::default() }
    }

    /// The store that inputs come from.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Runs `job`. On success all its required outputs exist.
    pub fn run(&self, job: &Job<'_>, attempt: &mut Attempt) -> Result<Workspace> {
        self.run_and_check(job, attempt, None)
    }

    /// Like [`run`](Self::run), and also tells what the job used outside its folder, even if it
    /// failed. Where that cannot be observed, the job is confined if it can be.
    pub fn run_observed(
        &self,
        job: &Job<'_>,
        attempt: &mut Attempt,
    ) -> (Result<Workspace>, Observation) {
        let mut observation = Observation::Incomplete("it did not start".to_owned());
        (self.run_and_check(job, attempt, Some(&mut observation)), observation)
    }

    fn run_and_check(
        &self,
        job: &Job<'_>,
        attempt: &mut Attempt,
        observation: Option<&mut Observation>,
    ) -> Result<Workspace> {
        let job = &*job.with_whole_env();
        let elsewhere = self.scratch_elsewhere(job)?;
        let scratch = elsewhere.as_deref().unwrap_or(self.store.scratch());
        let mut workspace = Workspace::stage(job, &self.store, scratch)?;
        let ran = self.run_in(job, &mut workspace, attempt, observation).and_then(|()| {
            let missing = job.outputs.iter().filter(|path| !workspace.path(path).exists());
            let missing: Vec<_> = missing.map(|path| format!("`{path}`")).collect();
            ensure!(
                missing.is_empty(),
                "it exited with status 0 but did not write {}",
                missing.join(", ")
            );
            secrets::check_outputs(job, &workspace)
        });
        if let (Err(_), Some(folder), Ok(())) =
            (&ran, &attempt.keep_failed_in, crate::check_interrupt())
        {
            let kept = workspace
                .add_tools(job)
                .and_then(|()| repro::keep(job, &workspace, &self.store, folder));
            if let Err(error) = kept {
                crate::warn(format_args!("cannot keep the failed folder: {error:#}"));
            }
        }
        ran.map(|()| workspace)
    }

    fn run_in(
        &self,
        job: &Job<'_>,
        workspace: &mut Workspace,
        attempt: &mut Attempt,
        observation: Option<&mut Observation>,
    ) -> Result<()> {
        let may_leave = !job.local_only && !self.sandbox && job.secrets.is_empty();
        if let Some(executor) = self.executor.as_ref().filter(|_| may_leave)
            && executor.execute(job, workspace.folder(), attempt)?
        {
            attempt.ran_remotely = true;
            attempt.ran_unconfined = true;
            if let Some(observation) = observation {
                *observation = Observation::Remote;
            }
            return Ok(());
        }
        workspace.add_tools(job)?;
        umask::apply_below(&workspace.root)?;
        let workspace = &*workspace;
        let cannot_observe = observation.as_ref().and_then(|_| observing_available().err());
        let is_confined = self.sandbox || (cannot_observe.is_some() && sandbox_available().is_ok());
        attempt.ran_unconfined |= !is_confined;
        let mut supervisor = Supervisor {
            work: workspace.folder(),
            node: &attempt.node,
            log: &attempt.log,
            masker: Masker::of(job),
            deadline: attempt.deadline,
            sandbox: is_confined.then(|| Sandbox::around(workspace, job.uses_tmp)),
            trace: (observation.is_some() && cannot_observe.is_none()).then(|| {
                let programs = job.programs.iter().map(|tool| workspace.tools[tool.name()].clone());
                Trace::new(workspace.root.parent().unwrap_or(&workspace.root), programs.collect())
            }),
        };
        let ran = job.commands.iter().try_for_each(|command| {
            run(job, command, workspace, &mut supervisor, &mut attempt.peak_memory)
        });
        if let Some(observation) = observation {
            *observation = match (supervisor.trace, &cannot_observe) {
                (Some(trace), _) => trace.finish(),
                (None, Some(why)) if !is_confined => Observation::Incomplete(format!(
                    "this machine can neither observe it ({why}) nor confine it (no Landlock)"
                )),
                (None, _) => Observation::Confined,
            };
        }
        ran.map_err(|error| match free_space(workspace.folder()) {
            _ if !error.is::<CommandFailed>() => error,
            Some(0..NEARLY_NO_SPACE) => {
                error.context(std::io::Error::from(std::io::ErrorKind::StorageFull))
            }
            _ if self.sandbox => error.context(
                "under --sandbox, where \"Permission denied\" means a file that was not declared",
            ),
            _ => match cannot_observe.filter(|_| is_confined) {
                Some(why) => error.context(format!(
                    "it ran confined, as this machine cannot observe it ({why}); there \
                     \"Permission denied\" means a file that is missing from `inputs`"
                )),
                None => error,
            },
        })
    }

    /// A scratch folder outside the cache, if the cache's path is one that the job cannot bear.
    fn scratch_elsewhere(&self, job: &Job<'_>) -> Result<Option<Arc<Scratch>>> {
        let usual = fs_err::canonicalize(self.store.scratch().path())?;
        let breaks_path = usual.as_os_str().as_bytes().contains(&b':');
        if is_shell_safe(&usual) || !(job.shell_safe || breaks_path) {
            return Ok(None);
        }
        let mut shared = self.safe_scratch.lock();
        if shared.is_none() {
            let candidates = [std::env::temp_dir(), "/var/tmp".into(), "/tmp".into()];
            let folder = (candidates.iter().filter_map(|folder| folder.canonicalize().ok()))
                .filter(|folder| is_shell_safe(folder))
                .find_map(|folder| private_temp_dir(&folder).ok())
                .context(
                    "no temporary folder has a plain path; set TMPDIR to one without spaces",
                )?;
            *shared = Some(Arc::new(Scratch::open(&folder)?));
        }
        Ok(shared.clone())
    }
}

fn run(
    job: &Job<'_>,
    command: &Command,
    workspace: &Workspace,
    supervisor: &mut Supervisor<'_>,
    peak_memory: &mut u64,
) -> Result<()> {
    let arguments = command.arguments.iter().map(|text| workspace.expand(text));
    let arguments = arguments.collect::<Result<Vec<OsString>>>()?;
    let (name, arguments) = arguments.split_first().context("a command has no program")?;
    let folder = workspace.folder_of(command);
    let env = workspace.environment(job)?;
    let program = if name.as_bytes().contains(&b'/') {
        folder.join(name)
    } else if let Some(found) = find_on(&env["PATH"], name) {
        found
    } else {
        bail!("the program `{}` is not installed, or not on PATH", name.display());
    };
    let mut process = std::process::Command::new(&program);
    process.args(arguments).current_dir(&folder).env_clear().env("PWD", &folder).envs(env);
    umask::set_for(&mut process);
    let (ending, peak) = supervisor.run(process)?;
    *peak_memory = peak.max(*peak_memory);
    let program = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
    ensure!(ending.is_success(), CommandFailed { program, ending });
    Ok(())
}
