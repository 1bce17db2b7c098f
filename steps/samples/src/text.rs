//! The lines of a list or of a labels file, as editors and spreadsheets save them.

use anyhow::{Result, ensure};

/// Ten times ImageNet's training set.
const MAX_SIZE: u64 = 512 << 20;

/// What may stand between the columns of a line, besides white space.
const SEPARATORS: [char; 3] = [',', ';', '|'];

/// The text of the file `written`, which has `size` bytes that `read` gives.
pub fn decode(written: &str, size: u64, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<String> {
    ensure!(size <= MAX_SIZE, "`{written}` is over {} MiB, too large for a list", MAX_SIZE >> 20);
    let text = encoding_rs::UTF_8.decode(&read()?).0.replace("\r\n", "\n").replace('\r', "\n");
    ensure!(!text.contains('\0'), "`{written}` is no text; save it as UTF-8");
    Ok(text)
}

pub fn is_separator(letter: char) -> bool {
    letter.is_whitespace() || SEPARATORS.contains(&letter)
}

/// `text` without the quotes, spaces and empty columns around it.
pub fn bare(text: &str) -> &str {
    text.trim_matches(|letter| is_separator(letter) || letter == '"')
}

/// The [`bare`] lines that are neither empty nor comments, each with its number from 1.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let numbered = (1..).zip(text.lines().map(bare));
    numbered.filter(|(_, line)| !line.is_empty() && !line.starts_with("# ") && *line != "#")
}

/// A path with the separators of Windows replaced, and without a leading `./`.
pub fn plain_path(text: &str) -> String {
    bare(text).replace('\\', "/").trim_start_matches("./").to_owned()
}

/// The start of `line`, for a message.
pub fn excerpt(line: &str) -> String {
    line.chars().take(120).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

/// What a sample can be, by extension. A dataset has one kind.
const KINDS: &[(&str, &[&str])] = &[
    ("images", &["jpg", "jpeg", "jfif", "png", "bmp"]),
    (".npy files", &["npy"]),
    (".npz files", &["npz"]),
    (".yuv files", &["yuv"]),
];

/// The extension of `name` in lower case, and the kind of sample that it stands for.
pub fn sample_kind(name: &str) -> Option<(&'static str, &'static str)> {
    let found = name.rsplit_once('.')?.1;
    KINDS.iter().find_map(|(kind, extensions)| {
        Some((*extensions.iter().find(|known| known.eq_ignore_ascii_case(found))?, *kind))
    })
}
