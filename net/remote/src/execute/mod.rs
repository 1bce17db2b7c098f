//! Runs jobs on a farm.
//!
//! A job's tools travel in its input tree, so the action's digest covers them and a worker needs
//! nothing but a shell. The farm is told not to cache: mlkiln keeps results itself, and a job that is
//! run again on purpose must really run.

mod inputs;
mod outputs;
mod script;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, bail};
use fs_err::os::unix::fs::OpenOptionsExt;
use mlkiln_cache::{CacheKey, Scratch, Size, Store, TreePath};
use mlkiln_exec::{Attempt, CommandFailed, Ending, Executor, Job, Meter, Part, Tool};

use self::inputs::{Inputs, Listing, Place};
use self::outputs::Outputs;
use self::script::{FAILED, INPUTS, SCRIPT, TOOLS, WORK};
use crate::backend::MAX_RESULT;
use crate::grpc::{Grpc, local};
use crate::link::{Fault, Link, Purpose};
use crate::proto::{self, Action, ActionResult, Digest, Platform};
use crate::sha::Hashing;
use crate::workers::{for_each, lock};

/// The shell's statuses for a program, or a library of it, that is missing or cannot be run.
const CANNOT_RUN: [i32; 2] = [126, 127];

const WORTH_SHOWING: u64 = 64 << 20;

pub struct Farm {
    server: Arc<Grpc>,
    link: Arc<Link>,
    store: Store,
    platform: Platform,
    tools: Mutex<HashMap<mlkiln_cache::Digest, Arc<Listing>>>,
    /// Held while a blob is sent, so that jobs which start together send a toolchain once.
    turns: Mutex<HashMap<Digest, Arc<Mutex<Option<Instant>>>>>,
}

impl Executor for Farm {
    fn execute(&self, job: &Job<'_>, folder: &Path, attempt: &mut Attempt) -> Result<bool> {
        if !job.tools.iter().all(Tool::is_portable) || !self.link.serves(Purpose::Execute)? {
            return Ok(false);
        }
        let all = || job.outputs.iter().chain(&job.optional_outputs);
        let mut wanted: Vec<_> = all()
            .filter(|path| !all().any(|outer| outer != *path && path.is_within(outer.as_str())))
            .collect();
        wanted.sort();
        wanted.dedup();
        let (action, inputs) = self.describe(job, folder, &wanted, attempt.deadline)?;
        if !self.send(&inputs)? {
            return Ok(false);
        }
        let Some(result) = self.request(|| self.server.execute(&action, attempt.deadline))? else {
            return Ok(false);
        };
        mlkiln_exec::check_interrupt()?;
        let Some(result) = result else { bail!(failure(job, 0, Ending::TimedOut)) };
        let Some(log) = self.request(|| self.log(&result))? else { return Ok(false) };
        if result.exit_code == 0 {
            let received = self.receive(&result, &wanted, folder)?;
            attempt.log.write_all(if received { &log } else { &[] })?;
            return Ok(received);
        }
        let marker = result
            .files
            .iter()
            .find(|file| file.name == FAILED)
            .and_then(|file| file.digest.as_ref());
        let index = marker.and_then(|marker| {
            String::from_utf8(self.read(marker).ok()?).ok()?.trim().parse().ok()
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
            return self.link.complain(fault, "running it here instead").map(|()| false);
        };
        attempt.log.write_all(&log)?;
        attempt.ran_remotely = true;
        bail!(failure(job, index, Ending::Exited(result.exit_code)))
    }
}

impl Farm {
    pub fn new(server: Arc<Grpc>, link: Arc<Link>, store: Store, platform: Platform) -> Self {
        Self { server, link, store, platform, tools: Mutex::default(), turns: Mutex::default() }
    }

    /// Runs a job that does nothing.
    pub fn check(&self) -> Result<&'static str> {
        let folder = self.store.scratch().fresh_path();
        fs_err::create_dir(&folder)?;
        let log = fs_err::File::create(self.store.scratch().fresh_path())?.into_file();
        let deadline = Some(Instant::now() + std::time::Duration::from_secs(60));
        let mut attempt = Attempt {
            log,
            deadline,
            keep_failed_in: None,
            peak_memory: 0,
            ran_remotely: false,
            ran_unconfined: false,
        };
        let job = Job { commands: vec![mlkiln_exec::Command::new("true")], ..Job::default() };
        self.execute(&job, &folder, &mut attempt).map(|_| "runs commands")
    }

    fn describe(
        &self,
        job: &Job<'_>,
        folder: &Path,
        wanted: &[&TreePath],
        deadline: Option<Instant>,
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
                inputs::describe(&path)?,
                Place::File(path),
            );
        }
        let script = script::script(job)?.into_bytes();
        inputs.add_file(SCRIPT, (Digest::of(&script), false), Place::Bytes(script));

        let outputs = wanted.iter().map(|path| format!("{WORK}/{path}"));
        let command = proto::Command {
            arguments: vec!["/bin/sh".to_owned(), SCRIPT.to_owned()],
            output_paths: [FAILED.to_owned()].into_iter().chain(outputs).collect(),
            platform: Some(self.platform.clone()),
        };
        let tools = job
            .tools
            .iter()
            .chain(&job.programs)
            .map(|tool| format!("{} {}\n", tool.name(), tool.digest()));
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let action = Action {
            command: Some(inputs.add_message(&command)),
            input_root: Some(inputs.seal()),
            timeout: left.map(|left| proto::Duration { seconds: left.as_secs() + 1 }),
            do_not_cache: true,
            salt: tools.collect::<String>().into_bytes(),
            platform: command.platform,
        };
        Ok((inputs.add_message(&action), inputs))
    }

    /// What a tool holds. That is a cached result, so the tool is read once ever.
    fn listing(&self, tool: &Tool) -> Result<Arc<Listing>> {
        let mut tools = lock(&self.tools);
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

    /// Uploads the inputs that the server lacks. Gives whether it has them all.
    fn send(&self, inputs: &Inputs) -> Result<bool> {
        let asked = Instant::now();
        let digests: Vec<_> =
            inputs.places.keys().filter(|digest| digest.size > 0).cloned().collect();
        let Some(missing) = self.request(|| self.server.missing(&digests))? else {
            return Ok(false);
        };
        let missing = HashSet::<Digest>::from_iter(missing);
        let mut due: Vec<_> =
            inputs.places.iter().filter(|(digest, _)| missing.contains(digest)).collect();
        due.sort_by_key(|(digest, _)| std::cmp::Reverse(digest.size));
        let total = due.iter().map(|(digest, _)| digest.size).sum();
        let meter = (total >= WORTH_SHOWING).then(|| {
            mlkiln_exec::detail("Uploading", format_args!("{} to {}", Size(total), self.link.name));
            Meter::new(&format!("to {}", self.link.name), Some(total))
        });
        for_each(&due, |(digest, place)| {
            let turn = lock(&self.turns).entry((*digest).clone()).or_default().clone();
            let mut sent = lock(&turn);
            if sent.is_none_or(|sent| sent < asked) && self.link.serves(Purpose::Execute)? {
                // A tool that cannot be installed is no fault of the server's.
                place.open()?;
                if self
                    .request(|| self.server.write(digest, &mut place.open().map_err(local)?))?
                    .is_some()
                {
                    self.link.tally.sent.fetch_add(digest.size, Relaxed);
                    *sent = Some(Instant::now());
                }
            }
            meter.iter().for_each(|meter| meter.advance(digest.size));
            Ok(())
        })?;
        self.link.serves(Purpose::Execute)
    }

    /// Downloads the outputs beside `folder`, and moves them in only when all are there.
    fn receive(&self, result: &ActionResult, wanted: &[&TreePath], folder: &Path) -> Result<bool> {
        let outputs = self.request(|| Outputs::of(result, wanted, |digest| self.read(digest)))?;
        let Some(outputs) = outputs.filter(|outputs| !outputs.has_links) else { return Ok(false) };
        let aside = folder.with_extension("received");
        for_each(&Vec::from_iter(&outputs.entries), |(path, file)| {
            let path = aside.join(path);
            let Some((digest, executable)) = file else { return Ok(fs_err::create_dir_all(path)?) };
            fs_err::create_dir_all(path.parent().unwrap_or(&aside))?;
            let mut options = fs_err::File::options();
            options.write(true).create(true).truncate(true).mode(if *executable {
                0o777
            } else {
                0o666
            });
            self.request(|| self.download(digest, options.open(&path).map_err(local)?)).map(drop)
        })?;
        if !self.link.serves(Purpose::Execute)? {
            return Ok(false);
        }
        for path in wanted {
            let (from, to) = (aside.join(path), folder.join(path));
            if fs_err::remove_file(&to).is_err() {
                Scratch::remove(&to);
            }
            if from.exists() {
                fs_err::rename(from, to)?;
            }
        }
        Ok(true)
    }

    fn log(&self, result: &ActionResult) -> Result<Vec<u8>, Fault> {
        let stream = |raw: &[u8], stored: &Option<Digest>| match stored {
            Some(digest) if digest.size > MAX_RESULT => {
                Ok(b"mlkiln: the log is too long to fetch\n".to_vec())
            }
            Some(digest) if raw.is_empty() && digest.size > 0 => self.read(digest),
            _ => Ok(raw.to_vec()),
        };
        Ok([
            stream(&result.stdout_raw, &result.stdout)?,
            stream(&result.stderr_raw, &result.stderr)?,
        ]
        .concat())
    }

    fn read(&self, digest: &Digest) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        if !digest.is_valid() || digest.size > MAX_RESULT {
            return Err(Fault::garbled());
        }
        self.download(digest, &mut bytes).map(|()| bytes)
    }

    fn download(&self, digest: &Digest, sink: impl Write) -> Result<(), Fault> {
        let mut hashing = Hashing::new(sink);
        let found = Fault::optional(self.server.read(digest, &mut hashing))?;
        let got = hashing.finish();
        self.link.tally.received.fetch_add(got.size, Relaxed);
        match found {
            None => Err(Fault::Lasting("has lost a job's output".to_owned())),
            Some(()) if got != *digest => {
                Err(Fault::Lasting("returned wrong bytes for a job's output".to_owned()))
            }
            Some(()) => Ok(()),
        }
    }

    fn request<T>(&self, request: impl FnMut() -> Result<T, Fault>) -> Result<Option<T>> {
        self.link.attempt(Purpose::Execute, request)
    }
}

fn failure(job: &Job<'_>, index: usize, ending: Ending) -> CommandFailed {
    let program = job.commands.get(index).and_then(|command| command.arguments.first()?.0.last());
    let name = match program {
        Some(Part::Literal(path) | Part::Tool(path)) => path.rsplit('/').next().unwrap_or_default(),
        _ => "the job",
    };
    CommandFailed { program: name.to_owned(), ending }
}
