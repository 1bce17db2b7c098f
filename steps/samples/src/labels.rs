//! A labels file: on each line a sample's path, then white space or a comma, and its class from 0.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use crate::text::{bare, excerpt, is_separator, lines, plain_path, sample_kind};

/// A sample's class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label {
    pub class: u64,
    /// The number of the line that gives it.
    pub line: usize,
}

/// The label of each of the samples `names` of `dataset`, from the `text` of the file `written`.
pub fn parse(
    written: &str,
    text: &str,
    dataset: &str,
    names: &[String],
) -> Result<Vec<Option<Label>>> {
    let index = Index::new(dataset, names);
    let mut labels: Vec<Option<Label>> = vec![None; names.len()];
    let mut is_past_title = false;
    for (line, content) in lines(text) {
        let shown = || format!("line {line} of `{written}`");
        let Some((path, class)) = split(content) else {
            let is_remark = !is_past_title || content.starts_with('#');
            let names_a_sample =
                content.split(is_separator).any(|word| sample_kind(bare(word)).is_some());
            ensure!(
                is_remark && (!names_a_sample || content.starts_with('#')),
                "{} is `{}`, but must be a sample's path and its class number, as in `cats/1.jpg 3`",
                shown(),
                excerpt(content)
            );
            continue;
        };
        let places = index.find(&path);
        // A title may end in a number, such as a year.
        if places.is_empty()
            && (content.starts_with('#') || !is_past_title && !has_extension(&path))
        {
            continue;
        }
        is_past_title = true;
        ensure!(
            !places.is_empty(),
            "{} labels `{}`, which is not among the samples of `{dataset}`; they have names such as `{}`",
            shown(),
            excerpt(&path),
            names[0]
        );
        for &place in places {
            let first = *labels[place].get_or_insert(Label { class, line });
            if first.class != class {
                bail!(
                    "{} gives `{path}` the class {class}, but line {} gives it {}",
                    shown(),
                    first.line,
                    first.class
                );
            }
        }
    }
    ensure!(
        is_past_title,
        "`{written}` labels no sample; a line must be a sample's path and its class number, as in `{} 3`",
        names[0]
    );
    Ok(labels)
}

/// The path and the class on a line. The class comes last, unless the line is a sample, its class
/// and remarks, or the class and then the sample.
fn split(line: &str) -> Option<(String, u64)> {
    let (path, last) = line.rsplit_once(is_separator)?;
    if let Some(class) = class_number(last) {
        return Some((plain_path(path), class));
    }
    let columns: Vec<_> = match line.contains([',', ';', '\t']) {
        true => line.split([',', ';', '\t']).map(bare).collect(),
        false => line.split_whitespace().map(bare).collect(),
    };
    let is_sample = |column: &str| sample_kind(column).is_some();
    let is_remark = |column: &&str| !is_sample(column) && class_number(column).is_none();
    match columns[..] {
        [class, path] if is_sample(path) => Some((plain_path(path), class_number(class)?)),
        [path, class, ref remarks @ ..] if is_sample(path) && remarks.iter().all(is_remark) => {
            Some((plain_path(path), class_number(class)?))
        }
        _ => None,
    }
}

/// A whole number from 0, which a spreadsheet or NumPy may have written with decimals or a power.
fn class_number(text: &str) -> Option<u64> {
    let number: f64 = bare(text).parse().ok()?;
    (number >= 0.0 && number.fract() == 0.0).then_some(number as u64)
}

fn has_extension(path: &str) -> bool {
    let extension = path.rsplit_once('.').map_or("", |(_, end)| end);
    extension.starts_with(|letter: char| letter.is_ascii_alphabetic())
}

/// The places of samples, by the ways to write their paths.
struct Index {
    /// What a path may start with: the dataset's own.
    prefix: String,
    exact: HashMap<String, Vec<usize>>,
    /// By path in lower case. Empty where that would stand for two files.
    folded: HashMap<String, Vec<usize>>,
}

impl Index {
    fn new(dataset: &str, names: &[String]) -> Self {
        // The lines of a list may all start with the folder that the labels leave out.
        let folders = names[0].match_indices('/').map(|(end, _)| &names[0][..=end]);
        let shared = folders.take_while(|folder| names.iter().all(|name| name.starts_with(folder)));
        let shared = shared.last().map_or(0, str::len);
        let mut exact: HashMap<String, Vec<usize>> = HashMap::new();
        for (place, name) in names.iter().enumerate() {
            let first_file = name.split(',').next().filter(|path| sample_kind(path).is_some());
            let mut spellings = vec![name.as_str(), &name[shared..]];
            spellings.extend(first_file);
            spellings.sort_unstable();
            spellings.dedup();
            for spelling in spellings {
                exact.entry(spelling.to_owned()).or_default().push(place);
            }
        }
        let mut folded: HashMap<String, Vec<usize>> = HashMap::new();
        for (name, places) in &exact {
            folded.entry(name.to_lowercase()).and_modify(Vec::clear).or_insert(places.clone());
        }
        Self { prefix: format!("{}/", plain_path(dataset).trim_end_matches('/')), exact, folded }
    }

    fn find(&self, path: &str) -> &[usize] {
        let spellings = || [Some(path), path.strip_prefix(&self.prefix)].into_iter().flatten();
        let exact = spellings().find_map(|path| self.exact.get(path));
        let found =
            exact.or_else(|| spellings().find_map(|path| self.folded.get(&path.to_lowercase())));
        found.map_or(&[], Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::decode;

    fn classes(bytes: &[u8]) -> Result<Vec<Option<u64>>> {
        let names = ["cats/1.jpg", "dogs/my dog, 2.jpg", "dogs/3.jpg"].map(String::from);
        let text = decode("l.txt", 0, || Ok(bytes.to_vec()))?;
        let labels = parse("l.txt", &text, "./val/", &names)?;
        Ok(labels.into_iter().map(|label| label.map(|label| label.class)).collect())
    }

    #[test]
    fn a_file_as_people_save_it_gives_the_same_labels() {
        let clean = "cats/1.jpg 3\ndogs/my dog, 2.jpg 0\n";
        let wide = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let typed = [
            clean,
            "3 cats/1.jpg\ndogs/my dog, 2.jpg 0.000000e+00",
            "cats/1.jpg,3,checked twice\ndogs/my dog, 2.jpg,0",
            "cats/1.jpg,3\r\n\r\n\"dogs/my dog, 2.jpg\",\"0\"",
            "\u{feff}Pets 2026;;\rfile;class;\r;;\rcats/1.jpg; 3;\rdogs/my dog, 2.jpg;0.0;\r",
            "# mine\n  ./CATS\\1.JPG\t3 \nval/dogs/my dog, 2.jpg\u{a0}00\n#dogs/3.jpg 1\ncats/1.jpg 3",
        ];
        for bytes in typed.map(|text| text.as_bytes().to_vec()).into_iter().chain([wide]) {
            assert_eq!(classes(&bytes).unwrap(), [Some(3), Some(0), None]);
        }
    }

    #[test]
    fn a_line_that_cannot_be_used_is_named() {
        for (text, message) in [
            ("cats/1.jpg 3\ncats/9.jpg 1", "line 2 of `l.txt` labels `cats/9.jpg`, which is not"),
            ("cats/1.jp 3\ndogs/3.jpg 1", "line 1 of `l.txt` labels `cats/1.jp`"),
            ("cats/1.jpg cat", "line 1 of `l.txt` is `cats/1.jpg cat`"),
            ("cats/1.jpg -1", "its class number"),
            ("cats/1.jpg 1.5", "its class number"),
            ("cats/1.jpg,3,4,sure", "its class number"),
            ("cats/1.jpg NaN", "its class number"),
            ("cats/1.jpg 3\ndogs", "line 2"),
            ("cats/1.jpg 3\ncats/1.jpg 4", "the class 4, but line 1 gives it 3"),
            ("cat\ndog\n", "labels no sample"),
            ("", "labels no sample"),
            ("c\0a\0", "is no text"),
        ] {
            let error = classes(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
