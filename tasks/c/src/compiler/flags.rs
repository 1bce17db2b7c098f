//! The files that a target's flags name.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use mlkiln_plan::{Planner, Settings};

/// Flags whose value is a file or folder that is read. The value is attached, or else the flag has no
/// `=` and the value is the next word.
#[rustfmt::skip]
const PATH_FLAGS: [&str; 14] = [
    "-include", "-imacros", "-isystem", "-iquote", "-idirafter", "--sysroot=", "--script=",
    "--version-script=", "-specs=", "-I", "-L", "-T", "-B", "@",
];

/// The endings of files that a linker takes without a flag.
const LINKED: [&str; 3] = [".o", ".a", ".ld"];

/// The most files of arguments, in all. More mean that they name each other.
const MOST_ARGUMENT_FILES: usize = 100;

/// The most bytes of a linker script or a file of arguments.
const LARGEST_SCRIPT: u64 = 1 << 20;

/// The key `flags`, with its relative paths leading into the project. The compiler runs in a
/// private folder, where it would pass over `-Iinclude` in silence.
pub fn read_flags(planner: &Planner, settings: &Settings) -> Result<Vec<String>> {
    let mut takes_path = false;
    let mut resolve = |word: &str, written: &str| {
        if ["-Xlinker", "-Wl", "-Wa", "-Wp"].contains(&word) {
            return Ok(word.to_owned());
        }
        let attached = PATH_FLAGS.into_iter().find(|flag| word.starts_with(flag));
        let is_linked = !word.starts_with('-') && LINKED.iter().any(|end| word.ends_with(end));
        let flag = if takes_path { Some("") } else { attached.or(is_linked.then_some("")) };
        takes_path = PATH_FLAGS.iter().any(|flag| flag.trim_end_matches('=') == word);
        let Some(flag) = flag.filter(|_| !takes_path) else { return Ok(word.to_owned()) };
        let path = planner.root().join(&word[flag.len()..]);
        planner.ensure_ordinary(settings, "flags", written, &path)?;
        // What the project lacks, the compiler may find on its own search paths.
        anyhow::Ok(if path.exists() { format!("{flag}{}", path.display()) } else { word.into() })
    };
    let mut flags = Vec::new();
    for written in &with_argument_files(planner, settings)? {
        let is_list = ["-Wl,", "-Wa,", "-Wp,"].iter().any(|start| written.starts_with(start));
        let words = written.split(|c| is_list && c == ',').map(|word| resolve(word, written));
        flags.push(words.collect::<Result<Vec<_>>>()?.join(","));
    }
    Ok(flags)
}

/// The key `flags`, with the words of each `@file` in its place, so that their paths are seen too.
fn with_argument_files(planner: &Planner, settings: &Settings) -> Result<Vec<String>> {
    let mut left: Vec<_> = settings.texts("flags").into_iter().rev().map(str::to_owned).collect();
    let (mut words, mut files) = (Vec::new(), 0);
    while let Some(word) = left.pop() {
        let path = word.strip_prefix('@').map(|name| planner.root().join(name));
        let Some(path) = path.filter(|path| path.is_file()) else {
            words.push(word);
            continue;
        };
        planner.ensure_ordinary(settings, "flags", &word, &path)?;
        let problem = |why: &str| settings.problem("flags", format_args!("`{word}` {why}"));
        let file = planner.files().file(&path)?;
        files += 1;
        ensure!(files <= MOST_ARGUMENT_FILES, problem("names itself, or too many other files"));
        ensure!(file.size() <= LARGEST_SCRIPT, problem("has more than 1 MiB of arguments"));
        let text = String::from_utf8_lossy(&file.read()?).replace('\r', " ");
        let inner = shell_words::split(&text).map_err(|_| problem("lacks a closing quote"))?;
        left.extend(inner.into_iter().rev());
    }
    Ok(words)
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
