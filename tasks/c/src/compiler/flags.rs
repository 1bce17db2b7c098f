//! The files that a target's flags name.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use mlkiln_plan::{Planner, Settings};

/// Flags whose value is a file or folder that is read. The value is attached, or the next word.
#[rustfmt::skip]
const PATH_FLAGS: [&str; 14] = [
    "-include", "-imacros", "-isystem", "-iquote", "-idirafter", "--sysroot=", "--script=",
    "--version-script=", "-specs=", "-I", "-L", "-T", "-B", "@",
];

/// The most bytes of a linker script or a file of arguments.
const LARGEST_SCRIPT: u64 = 1 << 20;

/// The key `flags`, with its relative paths leading into the project. The compiler runs in a
/// private folder, where it would pass over `-Iinclude` in silence.
pub fn read_flags(planner: &Planner, settings: &Settings) -> Result<Vec<String>> {
    let mut takes_path = false;
    let mut resolve = |word: &str, written: &str| {
        let flag = PATH_FLAGS.into_iter().find(|flag| word.starts_with(flag));
        let flag = if takes_path { Some("") } else { flag };
        takes_path = flag == Some(word);
        let Some(flag) = flag.filter(|_| !takes_path) else { return Ok(word.to_owned()) };
        let path = planner.root().join(&word[flag.len()..]);
        planner.ensure_ordinary(settings, "flags", written, &path)?;
        // What the project lacks, the compiler may find on its own search paths.
        anyhow::Ok(if path.exists() { format!("{flag}{}", path.display()) } else { word.into() })
    };
    let mut flags = Vec::new();
    for written in settings.texts("flags") {
        let is_list = ["-Wl,", "-Wa,", "-Wp,"].iter().any(|start| written.starts_with(start));
        let words = written.split(|c| is_list && c == ',').map(|word| resolve(word, written));
        flags.push(words.collect::<Result<Vec<_>>>()?.join(","));
    }
    Ok(flags)
}

/// `files`, and the files that the texts among them name, at any depth: a linker script's `INCLUDE`
/// and `INPUT`, or an `@file` in another. A relative name is looked for in each of `folders`.
pub fn with_named_files(mut files: Vec<PathBuf>, folders: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut folders = folders.to_vec();
    let mut found = BTreeSet::new();
    while let Some(file) = files.pop() {
        if !file.is_absolute() || !file.is_file() || !found.insert(file.clone()) {
            continue;
        }
        let text = script_text(&file)?;
        let quoted = text.split('"').skip(1).step_by(2);
        let bare = text.split(|c: char| c.is_whitespace() || "(),;=@\"'".contains(c));
        let words: BTreeSet<_> = quoted.chain(bare).filter(|word| !word.is_empty()).collect();
        let paths = words.iter().map(|word| Path::new(word.trim_start_matches("-L")));
        folders.extend(paths.filter(|path| path.is_absolute() && path.is_dir()).map(Into::into));
        for word in words {
            let names = match word.strip_prefix("-l") {
                Some(name) => vec![format!("lib{name}.so"), format!("lib{name}.a")],
                None => vec![word.trim_start_matches("-T").to_owned()],
            };
            for name in names {
                files.extend(folders.iter().map(|folder| folder.join(&name)));
                files.push(name.into());
            }
        }
    }
    Ok(found.into_iter().collect())
}

/// The text of `file` without its comments, or nothing if it is an object, a library or a header.
fn script_text(file: &Path) -> Result<String> {
    let mut reader = fs_err::File::open(file)?;
    let mut bytes = Vec::new();
    reader.by_ref().take(8).read_to_end(&mut bytes)?;
    let is_header = file.extension().is_some_and(|extension| extension == "h");
    if is_header || bytes.starts_with(b"\x7fELF") || bytes.starts_with(b"!<arch>") {
        return Ok(String::new());
    }
    reader.take(LARGEST_SCRIPT).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let before_comment = |part| str::split_once(part, "/*").map_or(part, |(before, _)| before);
    Ok(text.split("*/").map(before_comment).collect::<Vec<_>>().join(" "))
}
