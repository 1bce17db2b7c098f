//! A file's times stand in for its bytes only where no write can keep them.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use mlkiln_cache::Stamp;
use mlkiln_testkit::{Project, files_below, wait_until};

const FIRST_BYTES: &str = r#"
[task.small]
run = "head -c 1 small > o"
inputs = ["small"]
outputs = ["o"]

[task.large]
run = "head -c 1 large > o"
inputs = ["large"]
outputs = ["o"]
"#;

/// A file's first byte, mapped as numpy's mode `r+` maps it.
struct MappedByte(*mut u8);

impl MappedByte {
    fn of(path: &Path) -> Self {
        let file = File::options().read(true).write(true).open(path).unwrap();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no other memory is touched.
        let address = unsafe {
            libc::mmap(std::ptr::null_mut(), 1, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        assert_ne!(address, libc::MAP_FAILED);
        Self(address.cast())
    }

    fn set(&self, byte: u8) {
        // SAFETY: the mapping is never removed, and the file is never shortened.
        unsafe { self.0.write_volatile(byte) }
    }
}

fn writes_through_a_map_are_seen_in(parent: &Path) {
    let folder = tempfile::tempdir_in(parent).unwrap();
    let mut project = Project::new("");
    project.root = folder.path().to_owned();
    project.write("Build.toml", FIRST_BYTES);
    project.write("small", "0");
    project.write("large", vec![b'0'; 2 << 20]);
    let maps = ["small", "large"].map(|name| MappedByte::of(&project.path(name)));
    maps.iter().for_each(|map| map.set(b'1'));
    wait_until("the files have settled", || {
        Stamp::of(&fs::metadata(project.path("large")).unwrap()).is_settled(SystemTime::now())
    });
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    maps.iter().for_each(|map| map.set(b'2'));
    project.build(&[]).ran_only(&["large", "small"]);
    assert_eq!(project.read("out/small/o") + &project.read("out/large/o"), "22");
}

#[test]
fn a_write_through_a_memory_map_is_seen_on_a_disk() {
    writes_through_a_map_are_seen_in(env!("CARGO_TARGET_TMPDIR").as_ref());
}

#[test]
fn a_write_through_a_memory_map_is_seen_on_tmpfs() {
    writes_through_a_map_are_seen_in("/dev/shm".as_ref());
}

#[test]
fn cache_entries_dated_in_the_future_are_collected() {
    let project = Project::new("[task.t]\nrun = 'echo t > o'\noutputs = ['o']");
    project.build(&[]);
    let next_year = SystemTime::now() + Duration::from_secs(365 * 24 * 3600);
    for file in files_below(&project.cache) {
        File::open(file).unwrap().set_modified(next_year).unwrap();
    }
    let collected = project.run(&["cache", "gc", "--max-size", "0", "--json"]).ok().json();
    assert_eq!(collected["kept"]["bytes"], 0);
    // The task's result, and the entry by which `which` finds its output.
    assert_eq!(collected["removed"]["results"], 2);
}
