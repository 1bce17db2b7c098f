//! A list of samples, as `run_calibration.py --data_list` takes it.

use anyhow::{Result, bail};

use crate::text::{excerpt, lines, plain_path, sample_kind};

/// The paths on each line of `text`: one, or with commas between them, one for each input.
/// Each comes with the line's number.
pub fn parse(written: &str, text: &str) -> Result<Vec<(usize, Vec<String>)>> {
    let mut samples = Vec::new();
    for (number, line) in lines(text) {
        let mut paths = Vec::new();
        let mut pending = String::new();
        // A comma that follows no sample's extension is part of a name.
        for part in line.split(',') {
            pending.push_str(part);
            match sample_kind(&plain_path(&pending)) {
                Some(_) => paths.push(plain_path(&std::mem::take(&mut pending))),
                None => pending.push(','),
            }
        }
        if pending.is_empty() {
            samples.push((number, paths));
        } else if !line.starts_with('#') {
            bail!(
                "line {number} of `{written}` names no image, .npy or .npz file: `{}`; a list has \
                 only a sample's path on each line",
                excerpt(line)
            );
        }
    }
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_a_path_for_each_input() {
        let found = parse("l", "#mine\n./a.PNG\n\nb\\c, again.npy , \"d.npy\"\n").unwrap();
        let expected =
            [(2, vec!["a.PNG".to_owned()]), (4, vec!["b/c, again.npy".into(), "d.npy".into()])];
        assert_eq!(found, expected);
        let error = parse("l", "a.png\nb.png 3").unwrap_err().to_string();
        assert!(error.contains("line 2 of `l`") && error.contains("`b.png 3`"), "{error}");
    }
}
