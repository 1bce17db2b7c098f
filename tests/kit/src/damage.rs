//! Seeded mischief for property tests: damage to a cache or to outputs, and clean-ups.

use std::fs;
use std::path::Path;

use fastrand::Rng;

use crate::{Project, files_below};

/// Ways in which a file can go bad.
#[derive(Clone, Copy, Debug)]
pub enum Damage {
    /// It is gone.
    Removed,
    /// It has lost its second half.
    Cut,
    /// One bit of it is another, while its size and modification time are the same.
    Altered,
}

impl Damage {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Removed, Self::Cut, Self::Altered];

    /// Does it to `file`.
    pub fn apply(self, file: &Path) {
        let apply = || -> std::io::Result<()> {
            let (mut bytes, modified) = (fs::read(file)?, file.metadata()?.modified()?);
            let middle = bytes.len() / 2;
            match self {
                Self::Removed => return fs::remove_file(file),
                Self::Cut => bytes.truncate(middle),
                Self::Altered => bytes.get_mut(middle).into_iter().for_each(|byte| *byte ^= 1),
            }
            fs::write(file, bytes)?;
            fs::File::open(file)?.set_modified(modified)
        };
        apply().unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    }
}

/// Damages a few files of the cache or of `out/`, or cleans one of them up. Says what it did.
pub fn disturb(project: &Project, rng: &mut Rng) -> String {
    match rng.u8(..5) {
        0 => {
            let stats = project.run(&["cache", "stats", "--json"]).ok().json();
            let size = rng.u64(..=stats["bytes"].as_u64().expect("a size")).to_string();
            project.run(&["cache", "gc", "--max-size", &size]).ok();
            format!("gc to {size}")
        }
        1 => project.run(&["clean"]).ok().stderr,
        choice => {
            let mut files =
                files_below(&if choice == 2 { project.path("out") } else { project.cache.clone() });
            rng.shuffle(&mut files);
            let damage = Damage::ALL[rng.usize(..3)];
            files.truncate(1 + files.len() / 4);
            files.iter().for_each(|file| damage.apply(file));
            format!("{damage:?}: {files:?}")
        }
    }
}
