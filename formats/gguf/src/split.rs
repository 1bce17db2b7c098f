//! A model in several files, which `llama-gguf-split` names `STEM-00001-of-00003.gguf` and so on.

/// The most parts. The largest published models have fewer than a hundred.
const MAX_PARTS: u32 = 9999;

/// The names of all parts of the model that `file` is a part of, in order. Any other file is its own
/// only part.
pub fn parts(file: &str) -> Vec<String> {
    let numbered = || {
        let (start, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let read = |digits: &str| digits.parse::<u32>().ok().filter(|_| digits.len() == 5);
        let last = read(count).filter(|&last| last <= MAX_PARTS)?;
        read(number).filter(|number| (1..=last).contains(number))?;
        Some((1..=last).map(|part| format!("{stem}-{part:05}-of-{count}.gguf")).collect())
    };
    numbered().unwrap_or_else(|| vec![file.to_owned()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_leads_to_all() {
        let all = ["a-b-00001-of-00002.gguf", "a-b-00002-of-00002.gguf"];
        assert_eq!(all.map(parts), [all; 2]);
        for alone in ["best-of-3.gguf", "a-00003-of-00002.gguf", "a-00001-of-99999.gguf"] {
            assert_eq!(parts(alone), [alone]);
        }
    }
}
