//! A job's inputs up to the farm, and its outputs and log back, checked against their digests.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use mlkiln_cache::{Scratch, Size, TreePath};
use mlkiln_exec::Meter;
use parking_lot::Mutex;
use std::os::unix::fs::PermissionsExt;

use super::inputs::Inputs;
use super::outputs::Outputs;
use crate::backend::MAX_RESULT;
use crate::grpc::Grpc;
use crate::health::{Fault, Health, Purpose};
use crate::proto::{ActionResult, Digest};
use crate::sha::Hashing;
use crate::workers::for_each;

/// Smaller uploads get no progress bar.
const WORTH_SHOWING: u64 = 64 << 20;

pub struct Transfers {
    server: Arc<Grpc>,
    health: Arc<Health>,
    /// When each blob was last sent. A blob's lock is held while it is sent, so that jobs which
    /// start together send a toolchain once.
    sent_at: Mutex<HashMap<Digest, Arc<Mutex<Option<Instant>>>>>,
}

impl Transfers {
    pub fn new(server: Arc<Grpc>, health: Arc<Health>) -> Self {
        Self { server, health, sent_at: Mutex::default() }
    }

    /// Uploads the inputs that the server lacks. Gives whether it has them all.
    pub fn send(&self, inputs: &Inputs) -> Result<bool> {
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
            mlkiln_exec::detail(
                "Uploading",
                format_args!("{} to {}", Size(total), self.health.name),
            );
            Meter::new(&format!("to {}", self.health.name), Some(total))
        });
        for_each(&due, |(digest, place)| {
            let turn = self.sent_at.lock().entry((*digest).clone()).or_default().clone();
            let mut sent = turn.lock();
            if sent.is_none_or(|sent| sent < asked) && self.health.serves(Purpose::Execute)? {
                // A tool that cannot be installed is no fault of the server's.
                place.open()?;
                if self
                    .request(|| {
                        self.server.write(digest, &mut place.open().map_err(Fault::local)?)
                    })?
                    .is_some()
                {
                    self.health.totals.sent.fetch_add(digest.size, Relaxed);
                    *sent = Some(Instant::now());
                }
            }
            meter.iter().for_each(|meter| meter.advance(digest.size));
            Ok(())
        })?;
        self.health.serves(Purpose::Execute)
    }

    /// Downloads the outputs beside `folder`, and moves them in only when all are there.
    pub fn receive(
        &self,
        result: &ActionResult,
        wanted: &[&TreePath],
        folder: &Path,
    ) -> Result<bool> {
        let outputs = self.request(|| Outputs::of(result, wanted, |digest| self.read(digest)))?;
        let Some(outputs) = outputs.filter(|outputs| !outputs.has_links) else { return Ok(false) };
        let aside = folder.with_extension("received");
        for_each(&Vec::from_iter(&outputs.entries), |(path, file)| {
            let path = aside.join(path);
            let Some((digest, executable)) = file else { return Ok(fs_err::create_dir_all(path)?) };
            fs_err::create_dir_all(path.parent().unwrap_or(&aside))?;
            let create = || {
                let file = fs_err::File::create(&path)?;
                // The modes that the job's own umask gives, whatever this process's is.
                let mode = if *executable { 0o755 } else { 0o644 };
                file.set_permissions(PermissionsExt::from_mode(mode)).map(|()| file)
            };
            self.request(|| self.download(digest, create().map_err(Fault::local)?)).map(drop)
        })?;
        if !self.health.serves(Purpose::Execute)? {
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

    /// What the job printed.
    pub fn log(&self, result: &ActionResult) -> Result<Vec<u8>, Fault> {
        let stream = |raw: &[u8], stored| match Digest::from_field(stored) {
            Some(digest) if digest.size > MAX_RESULT => {
                Ok(b"mlkiln: the log is too long to fetch\n".to_vec())
            }
            Some(digest) if raw.is_empty() && digest.size > 0 => self.read(&digest),
            _ => Ok(raw.to_vec()),
        };
        Ok([
            stream(&result.stdout_raw, &result.stdout_digest)?,
            stream(&result.stderr_raw, &result.stderr_digest)?,
        ]
        .concat())
    }

    /// A small blob, checked.
    pub fn read(&self, digest: &Digest) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        if digest.size > MAX_RESULT {
            return Err(Fault::garbled());
        }
        self.download(digest, &mut bytes).map(|()| bytes)
    }

    fn download(&self, digest: &Digest, sink: impl Write) -> Result<(), Fault> {
        let mut hashing = Hashing::new(sink);
        let found = Fault::optional(self.server.read(digest, &mut hashing))?;
        let got = hashing.finish();
        self.health.totals.received.fetch_add(got.size, Relaxed);
        match found {
            None => Err(Fault::Permanent("has lost a job's output".to_owned())),
            Some(()) if got != *digest => {
                Err(Fault::Permanent("returned wrong bytes for a job's output".to_owned()))
            }
            Some(()) => Ok(()),
        }
    }

    /// Makes a request, with retries. Gives `None` if the farm has been given up.
    pub fn request<T>(&self, request: impl FnMut() -> Result<T, Fault>) -> Result<Option<T>> {
        self.health.attempt(Purpose::Execute, request)
    }
}
