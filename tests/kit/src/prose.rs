//! Real texts that every machine with this repository has, to calibrate and measure a model on.

use std::fs;
use std::path::Path;

use crate::{files_below, repository};

/// The pages of the manual that are kept out of [`calibration`].
const UNSEEN_PAGES: [&str; 2] = ["architecture.md", "remote.md"];
const LICENCES: &str = "/usr/share/common-licenses";

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Most of the manual, and three licences.
pub fn calibration() -> String {
    let mut files = files_below(&repository().join("docs"));
    files.retain(|file| {
        file.extension().is_some_and(|ending| ending == "md")
            && !UNSEEN_PAGES.iter().any(|page| file.ends_with(page))
    });
    files.sort();
    files.extend(["Apache-2.0", "GFDL-1.3", "MPL-2.0"].map(|name| Path::new(LICENCES).join(name)));
    files.iter().map(read).collect()
}

/// Texts that are not in [`calibration`], each with its name: two of its kinds, and source code.
pub fn unseen() -> [(&'static str, String); 3] {
    let pages = UNSEEN_PAGES.map(|page| read(repository().join("docs").join(page)));
    [
        ("manual", pages.concat()),
        ("licence", read(Path::new(LICENCES).join("GPL-3"))),
        ("code", read(repository().join("tools/bmodel_diff.py"))),
    ]
}
