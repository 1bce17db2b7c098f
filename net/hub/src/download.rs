//! Downloading a file, which resumes after a break and is checked against its hash, or a range of one.

use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use fs_err as fs;
use mlkiln_exec::Meter;

use crate::checksum::Checksum;
use crate::client::Client;
use crate::listing::ListedFile;
use crate::retry::{Retries, retrying};

/// Downloads `entry` to `path`, whose folder exists. The caller holds the lock for that path.
pub(crate) fn download(
    client: &Client,
    repo: &str,
    commit: &str,
    entry: &ListedFile,
    path: &Path,
) -> Result<()> {
    let partial = path.with_added_extension("incomplete");
    let mut file = fs::OpenOptions::new().read(true).append(true).create(true).open(&partial)?;
    let label = format!("{} of {repo}", entry.name);
    mlkiln_exec::status("Downloading", &label);
    let meter = Meter::new(&label, Some(entry.size));
    meter.advance(file.metadata()?.len());
    let mut retries = Retries::default();
    let mut furthest = file.metadata()?.len();
    loop {
        let had = file.metadata()?.len();
        match transfer(client, repo, commit, entry, &mut file, &meter) {
            Ok(checksum) if checksum == entry.checksum => break,
            // What an earlier attempt left may be the bad part.
            Ok(_) if had > 0 => file.set_len(0)?,
            Ok(checksum) => {
                fs::remove_file(&partial)?;
                bail!(
                    "the download hashes to {checksum}, not to {}; try again, and check any \
                         mirror in {}",
                    entry.checksum,
                    client.env.hub.words().endpoint_variable
                );
            }
            Err(error) => {
                // A long download may break often; it is given up only once it stands still.
                if file.metadata()?.len() > furthest {
                    furthest = file.metadata()?.len();
                    retries = Retries::default();
                }
                retries.pause_after(error)?;
            }
        }
    }
    // With a time in the past, an edit shows in the file's stamp however soon it comes.
    file.file().set_modified(SystemTime::now() - Duration::from_secs(10))?;
    file.sync_data()?;
    Ok(fs::rename(partial, path)?)
}

/// Fills `bytes` with those of `entry` from `offset` on. They are not checked.
pub(crate) fn download_range(
    client: &Client,
    repo: &str,
    commit: &str,
    entry: &ListedFile,
    offset: u64,
    bytes: &mut [u8],
) -> Result<()> {
    let Some(last) = (offset..offset + bytes.len() as u64).last() else { return Ok(()) };
    retrying(|| {
        mlkiln_exec::check_interrupt()?;
        let (start, mut body) = client.open(repo, commit, &entry.name, offset, Some(last))?;
        io::copy(&mut body.by_ref().take(offset - start), &mut io::sink())
            .and_then(|_| body.read_exact(bytes))
            .map_err(|error| client.unreachable(error))
    })
}

/// Completes `file`, and returns the hash of all of it.
fn transfer(
    client: &Client,
    repo: &str,
    commit: &str,
    entry: &ListedFile,
    file: &mut fs::File,
    meter: &Meter,
) -> Result<Checksum> {
    let mut hasher = entry.checksum.hasher(entry.size);
    file.rewind()?;
    let mut done = hasher.read(&mut *file)?;
    if done >= entry.size {
        return Ok(hasher.finish());
    }
    let (start, mut body) = client.open(repo, commit, &entry.name, done, None)?;
    if start != done {
        file.set_len(0)?;
        (hasher, done) = (entry.checksum.hasher(entry.size), 0);
    }
    let mut buffer = vec![0; 1 << 18];
    while done < entry.size {
        mlkiln_exec::check_interrupt()?;
        let count = body.read(&mut buffer).map_err(|error| client.unreachable(error))?;
        ensure!(count > 0, client.unreachable(io::Error::other("the download was cut short")));
        hasher.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
        done += count as u64;
        meter.advance(count as u64);
    }
    Ok(hasher.finish())
}
