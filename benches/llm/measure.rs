//! What one command costs.

use std::fs;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    /// Of the process and all that it waited for.
    pub cpu_seconds: f64,
    /// The peak resident bytes of the process alone, as last seen before it ended.
    pub own_memory: u64,
    /// The peak resident bytes of the largest process, as far as the caller knows its children.
    pub largest_memory: u64,
}

/// Runs `command`, which must succeed, after the writes of earlier ones have reached the disk.
pub fn measure(mut command: Command) -> Cost {
    assert!(Command::new("sync").status().unwrap().success());
    let mut log = tempfile::tempfile().unwrap();
    command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let (cpu_before, started) = (children_cpu_seconds(), Instant::now());
    let mut child = command.spawn().unwrap();
    let status_file = format!("/proc/{}/status", child.id());
    let watcher = std::thread::spawn(move || {
        let mut peak = 0;
        while let Some(seen) = peak_memory(&status_file) {
            peak = seen;
            std::thread::sleep(Duration::from_millis(10));
        }
        peak
    });
    let status = child.wait().unwrap();
    let (seconds, cpu_seconds) =
        (started.elapsed().as_secs_f64(), children_cpu_seconds() - cpu_before);
    let mut printed = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut printed)).unwrap();
    assert!(status.success(), "{command:?}: {status}\n{}", String::from_utf8_lossy(&printed));
    let own_memory = watcher.join().unwrap();
    Cost { seconds, cpu_seconds, own_memory, largest_memory: own_memory }
}

/// The bytes that a file or folder takes on the disk.
pub fn size_of(path: &Path) -> u64 {
    let output = Command::new("du").args(["-s", "-B1"]).arg(path).output().unwrap();
    String::from_utf8_lossy(&output.stdout).split('\t').next().unwrap().parse().unwrap()
}

fn peak_memory(status_file: &str) -> Option<u64> {
    let status = fs::read_to_string(status_file).ok()?;
    let kibibytes = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// Fields 16 and 17 of `/proc/self/stat`, which count hundredths of a second.
fn children_cpu_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
    fields.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}
