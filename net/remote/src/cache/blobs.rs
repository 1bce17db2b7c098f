//! Blobs up and down, several chunks at a time, in the memory of a few chunks.

use std::collections::{BTreeMap, HashSet};
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use mlkiln_cache::{Blob, BlobWriter, CacheKey, Record, Size, Store};
use mlkiln_exec::Meter;
use parking_lot::{Condvar, Mutex};
use prost::Message;

use super::entry::{self, CHUNK, Chunks};
use super::session::Session;
use crate::health::Purpose;
use crate::proto::{ActionResult, Digest};
use crate::workers::{TRANSFERS, for_each, on_threads};

/// Smaller downloads are over before a progress bar could be read.
const WORTH_SHOWING: u64 = 4 << 20;

/// A blob whose chunks arrive in any order, and are written in turn.
struct Assembly {
    writer: BlobWriter,
    written: usize,
    abandoned: bool,
}

impl Session {
    pub(super) fn download(&self, store: &Store, blobs: &[Blob]) -> Result<()> {
        let mut blobs = blobs.to_vec();
        let knowledge = self.knowledge.lock();
        blobs.retain(|blob| !knowledge.unusable.contains(blob));
        drop(knowledge);
        if !self.health.serves(Purpose::Read)? {
            return Ok(());
        }
        blobs.sort_by_key(|blob| std::cmp::Reverse(blob.size));
        let total = blobs.iter().fold(0, |sum: u64, blob| sum.saturating_add(blob.size));
        let meter = (total >= WORTH_SHOWING).then(|| {
            mlkiln_exec::detail(
                "Downloading",
                format_args!("{} from {}", Size(total), self.health.name),
            );
            Meter::new(&format!("from {}", self.health.name), Some(total))
        });
        for_each(&blobs, |&blob| {
            let Some(chunks) = self.chunks_of(blob)? else { return Ok(()) };
            let turn = self.transfer_lock(blob);
            let _turn = turn.lock();
            if store.has(blob) || self.knowledge.lock().unusable.contains(&blob) {
                return Ok(());
            }
            let writer = self.assemble(store.writer()?, &chunks, meter.as_ref())?;
            let fault = match writer {
                Some(writer) if writer.blob() == blob => return writer.finish().map(drop),
                Some(_) => "returned wrong bytes for",
                None if self.health.serves(Purpose::Read)? => "has lost",
                None => return Ok(()),
            };
            self.knowledge.lock().unusable.insert(blob);
            self.health.complain(
                format_args!("{fault} the blob {}", blob.digest.short()),
                "it is made again",
            )
        })
    }

    /// Writes `chunks` in order. Gives `None` if one cannot be had.
    fn assemble(
        &self,
        writer: BlobWriter,
        chunks: &[Digest],
        meter: Option<&Meter>,
    ) -> Result<Option<BlobWriter>> {
        let assembly = Mutex::new(Assembly { writer, written: 0, abandoned: false });
        let next = AtomicUsize::new(0);
        let advanced = Condvar::new();
        on_threads(chunks.len().min(TRANSFERS), || {
            loop {
                // The buffer is taken first, so the earliest open chunk always has one.
                let mut buffer = self.buffers.take();
                let index = next.fetch_add(1, Relaxed);
                let Some(chunk) = chunks.get(index) else { return Ok(()) };
                let got = self.get(chunk, &mut buffer);
                let mut assembly = assembly.lock();
                advanced.wait_while(&mut assembly, |it| it.written < index && !it.abandoned);
                let written = got.and_then(|got| match got {
                    Some(true) if !assembly.abandoned => {
                        Ok(assembly.writer.write_all(&buffer).map(|()| true)?)
                    }
                    _ => Ok(false),
                });
                assembly.written += 1;
                assembly.abandoned |= !matches!(written, Ok(true));
                advanced.notify_all();
                if !written? {
                    return Ok(());
                }
                meter.inspect(|meter| meter.advance(chunk.size));
            }
        })?;
        let assembly = assembly.into_inner();
        Ok((!assembly.abandoned).then_some(assembly.writer))
    }

    /// Uploads a result, its blobs first. One with a blob that nobody has is left out.
    pub(super) fn send(&self, store: &Store, key: CacheKey, record: &Record) -> Result<()> {
        if !self.health.serves(Purpose::Write)? {
            return Ok(());
        }
        let blobs = Vec::from_iter(HashSet::<Blob>::from_iter(record.blobs()));
        let sent = Mutex::new(BTreeMap::new());
        for_each(&blobs, |&blob| {
            let chunks = self.upload(store, blob)?;
            sent.lock().extend(chunks.map(|chunks| (blob, chunks)));
            Ok(())
        })?;
        let sent = sent.lock();
        if sent.len() < blobs.len() {
            return Ok(());
        }
        let mut result = ActionResult {
            output_files: entry::files(&sent),
            stdout_raw: record.encode(key),
            ..ActionResult::default()
        };
        if result.stdout_raw.len() > entry::MAX_INLINE {
            let stored = self.put(&std::mem::take(&mut result.stdout_raw), false)?;
            result.stdout_digest = stored.map(|digest| digest.to_api());
        }
        let action = entry::action(key);
        if self
            .health
            .attempt(Purpose::Write, || self.backend.put_result(&action, &result))?
            .is_some()
        {
            self.health.totals.sent.fetch_add(result.encoded_len() as u64, Relaxed);
            self.ledger.lock().insert(key);
        }
        Ok(())
    }

    /// Makes sure that the remote has `blob`. Gives `None` if it does not.
    fn upload(&self, store: &Store, blob: Blob) -> Result<Option<Chunks>> {
        let is_unusable = || self.knowledge.lock().unusable.contains(&blob);
        if !store.has(blob) {
            // A result may be made of sections that never left the remote.
            return if is_unusable() { Ok(None) } else { self.chunks_of(blob) };
        }
        let Ok(reader) = store.reader(blob) else { return Ok(None) };
        let turn = self.transfer_lock(blob);
        let mut turn = turn.lock();
        if turn.is_none() {
            *turn = self.upload_chunks(reader, blob.size, is_unusable())?;
        }
        Ok(turn.clone())
    }

    fn upload_chunks(
        &self,
        reader: impl Read + Send,
        size: u64,
        overwrite: bool,
    ) -> Result<Option<Chunks>> {
        let count = size.div_ceil(CHUNK);
        let source = Mutex::new((reader, 0..count));
        let chunks = Mutex::new(vec![None; count as usize]);
        on_threads((count as usize).min(TRANSFERS / 2), || {
            while self.health.serves(Purpose::Write)? {
                let mut buffer = self.buffers.take();
                let mut guard = source.lock();
                let Some(index) = guard.1.next() else { break };
                buffer.resize(CHUNK.min(size - index * CHUNK) as usize, 0);
                // A damaged local blob is the store's to heal.
                if guard.0.read_exact(&mut buffer).is_err() {
                    break;
                }
                drop(guard);
                let digest = self.put(&buffer, overwrite)?;
                chunks.lock()[index as usize] = digest;
            }
            Ok(())
        })?;
        Ok(chunks.into_inner().into_iter().collect())
    }

    /// How the remote stores `blob`, if any result there names it.
    fn chunks_of(&self, blob: Blob) -> Result<Option<Chunks>> {
        let known = || self.knowledge.lock().chunks.get(&blob).cloned();
        let named_by = self.knowledge.lock().named_by.get(&blob).cloned().unwrap_or_default();
        for key in named_by {
            if known().is_none() {
                self.fetch(key)?;
            }
        }
        Ok(known())
    }

    /// The lock that a thread holds while it sends or fetches `blob`.
    fn transfer_lock(&self, blob: Blob) -> Arc<Mutex<Option<Chunks>>> {
        self.knowledge.lock().transfer_locks.entry(blob).or_default().clone()
    }
}
