//! Reads what GCC and Clang print for `-###` and `-MD`.

use std::path::PathBuf;

/// Flags whose value is a file that is written, not read.
const OUTPUT_FLAGS: [&str; 6] = ["-o", "-MF", "-MD", "-MMD", "-Map", "-dependency-file"];

/// The commands in the output of `-###`. Each stands on a line that starts with a space, quoted as
/// for a shell.
pub fn commands(listing: &str) -> Vec<Vec<String>> {
    let lines = listing.lines().filter(|line| line.starts_with(' '));
    let words = lines.map(|line| shell_words::split(line).unwrap_or_else(|_| vec![line.into()]));
    words.filter(|words| words.len() > 1).collect()
}

/// The line that names the compiler's version. Where jobs cannot be observed, it stands for shared
/// libraries, such as Clang's, that hold the compiler's code but are in no command.
pub fn version(listing: &str) -> Option<&str> {
    listing.lines().find(|line| !line.starts_with(' ') && line.contains(" version "))
}

/// `word` without the random part of a file's name in the folder `temporary`.
pub fn without_temporary_name(word: &str, temporary: &str) -> String {
    match word.split_once(temporary) {
        Some((flag, name)) => {
            format!("{flag}$TEMPORARY.{}", name.rsplit_once('.').unwrap_or_default().1)
        }
        None => word.to_owned(),
    }
}

/// The paths that a command with these `arguments` may read: the absolute ones in them, and where
/// a linker would look for each `-lNAME`. They need not exist.
pub fn possible_inputs(arguments: &[String]) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let library_folders = library_folders(arguments);
    let mut previous = "";
    for word in arguments {
        if let Some(start) = word.find('/') {
            let (flag, path) = word.split_at(start);
            match if flag.is_empty() { previous } else { flag.trim_end_matches('=') } {
                "-L" => {}
                flag if OUTPUT_FLAGS.contains(&flag) => {}
                _ => paths.push(path.into()),
            }
        }
        if previous == "-T" && !word.starts_with('/') {
            paths.extend(library_folders.iter().map(|folder| folder.join(word)));
        }
        previous = word;
    }
    for name in arguments.iter().filter_map(|word| word.strip_prefix("-l")) {
        let files = match name.strip_prefix(':') {
            Some(file) => vec![file.to_owned()],
            None => vec![format!("lib{name}.so"), format!("lib{name}.a")],
        };
        for folder in &library_folders {
            paths.extend(files.iter().map(|file| folder.join(file)));
        }
    }
    paths
}

/// The folders in which a linker with these `arguments` looks for files.
pub fn library_folders(arguments: &[String]) -> Vec<PathBuf> {
    let attached = arguments.iter().filter_map(|word| word.strip_prefix("-L"));
    let apart = arguments.windows(2).filter(|pair| pair[0] == "-L").map(|pair| &*pair[1]);
    attached.chain(apart).map(PathBuf::from).filter(|path| path.is_absolute()).collect()
}

/// The absolute paths in a rule for make, in which spaces, `#` and `$` are escaped.
pub fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let rule =
        rule.replace("\\\n", " ").replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$");
    let words = rule.split_ascii_whitespace().filter(|word| word.starts_with('/'));
    words.map(|word| word.replace('\0', " ").into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_words_are_read_and_other_lines_are_no_commands() {
        let listing =
            "clang version 1\n (in-process)\n \"/a b/cc\" \"-D\\$\\\"\"\nPATH=/x\n as -o x.o";
        assert_eq!(commands(listing), [vec!["/a b/cc", "-D$\""], vec!["as", "-o", "x.o"]]);
        assert_eq!(version(listing), Some("clang version 1"));
    }

    #[test]
    fn inputs_and_libraries_are_found_but_no_outputs() {
        let words = shell_words::split("-plugin=/p.so -o /out -Map=/map -lm -L /l /crt.o").unwrap();
        let expected = ["/p.so", "/crt.o", "/l/libm.so", "/l/libm.a"].map(PathBuf::from);
        assert_eq!(possible_inputs(&words), expected);
    }

    #[test]
    fn escapes_in_a_rule_are_undone() {
        let found = prerequisites("x.o: x.c /a\\ b/\\#$$.h \\\n /c.h\n");
        assert_eq!(found, ["/a b/#$.h", "/c.h"].map(PathBuf::from));
    }
}
