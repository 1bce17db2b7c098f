//! The shell that reads a string in `run`, and the program that such a script starts with.

/// `/bin/sh` may be a dash, which cannot tell that the start of a pipeline failed.
pub(crate) const BASH: &str = "/bin/bash";

/// Stops at the first failure, also in a pipeline or within `$(...)`.
const STRICT: [&str; 5] = ["-e", "-o", "pipefail", "-O", "inherit_errexit"];

/// Keeps the meaning that POSIX's `sh` gives a script: `echo` reads backslashes, aliases work, and
/// `{a,b}` is plain text. `--posix` would have `echo -n` print its option.
const AS_SH: [&str; 5] = ["-O", "xpg_echo", "-O", "expand_aliases", "+B"];

/// The program and arguments that run `script`.
pub(crate) fn arguments_for(script: &str) -> Vec<&str> {
    [&[BASH][..], &STRICT, &AS_SH, &["-c", script]].concat()
}

/// Words that the shell knows without looking for a program.
const SHELL_WORDS: &[&str] = &[
    "!",
    ".",
    ":",
    "[",
    "alias",
    "break",
    "case",
    "cd",
    "command",
    "continue",
    "echo",
    "eval",
    "exec",
    "exit",
    "export",
    "false",
    "for",
    "getopts",
    "hash",
    "if",
    "kill",
    "printf",
    "pwd",
    "read",
    "readonly",
    "return",
    "set",
    "shift",
    "test",
    "times",
    "trap",
    "true",
    "type",
    "ulimit",
    "umask",
    "unset",
    "until",
    "wait",
    "while",
    "{",
    "[[",
    "declare",
    "let",
    "mapfile",
    "readarray",
    "pushd",
    "shopt",
    "source",
    "time",
];

/// The program that a shell script starts with, if that can be told without running it.
pub(crate) fn first_word(script: &str) -> Option<String> {
    let mut rest = script;
    loop {
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '(');
        if rest.starts_with('#') {
            rest = rest.split_once('\n')?.1;
            continue;
        }
        let (raw, after) = rest.split_at(word_length(rest));
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let defines_or_redirects = after.trim_start().starts_with('(')
            || (after.starts_with(['<', '>']) && raw.parse::<u8>().is_ok());
        if raw.is_empty() || defines_or_redirects || raw.contains('`') || raw.starts_with("PATH=") {
            return None;
        }
        if raw == "exec" || raw.split_once('=').is_some_and(|(name, _)| is_name(name)) {
            rest = after;
            continue;
        }
        let is_program = !SHELL_WORDS.contains(&raw) && !raw.contains(['$', '*', '?']);
        if !raw.contains(['\'', '"', '\\']) {
            return is_program.then(|| raw.to_owned());
        }
        return shell_words::split(raw).ok()?.pop().filter(|_| is_program);
    }
}

/// The length in bytes of the shell word that `text` starts with, quotes included.
fn word_length(text: &str) -> usize {
    let (mut quote, mut escaped) = (None, false);
    let end = text.find(|c: char| {
        match (std::mem::take(&mut escaped), quote, c) {
            (true, ..) => {}
            (_, None | Some('"'), '\\') => escaped = true,
            (_, None, '"' | '\'') => quote = Some(c),
            (_, Some(open), _) if open == c => quote = None,
            (_, None, _) => return c.is_whitespace() || ";&|<>()".contains(c),
            _ => {}
        }
        false
    });
    end.unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::first_word;

    #[test]
    fn the_first_program_is_found_behind_shell_syntax() {
        for script in [
            "tar cf a b",
            "  tar>x",
            "A='1 2' B=$C tar",
            "(tar x)",
            "# note\n\"tar\" x",
            "exec tar",
            "t\\ar;",
        ] {
            assert_eq!(first_word(script).as_deref(), Some("tar"), "{script}");
        }
        assert_eq!(first_word("'my tool' x").as_deref(), Some("my tool"));
    }

    #[test]
    fn shell_words_and_expansions_are_no_programs() {
        for script in [
            "cd x && tar",
            "for a in b; do :; done",
            "$CC a.c",
            "f() { :; }; f",
            "> o",
            "2>e tar",
            "a=$(x y)",
            "a=1; b",
            "PATH=sdk tar",
        ] {
            assert_eq!(first_word(script), None, "{script}");
        }
    }
}
