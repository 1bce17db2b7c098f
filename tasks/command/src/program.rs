//! A task's command, and the programs that enter its key.

use std::path::Path;

use anyhow::{Result, bail};
use mlkiln_exec::{Tool, find_program};
use mlkiln_plan::{Planner, Settings};

use crate::inputs::Inputs;

/// Words that POSIX's `sh` knows without looking for a program.
const SHELL_WORDS: &[&str] = &[
    "!", ".", ":", "[", "alias", "break", "case", "cd", "command", "continue", "echo", "eval",
    "exec", "exit", "export", "false", "for", "getopts", "hash", "if", "kill", "printf", "pwd",
    "read", "readonly", "return", "set", "shift", "test", "times", "trap", "true", "type",
    "ulimit", "umask", "unset", "until", "wait", "while", "{",
];

/// The command's arguments and programs. A program inside the project joins `inputs` instead.
pub(crate) fn find(
    planner: &Planner,
    settings: &Settings,
    inputs: &mut Inputs,
) -> Result<(Vec<String>, Vec<Tool>)> {
    let words = settings.texts("run");
    if words.first().is_none_or(|word| word.trim().is_empty()) {
        bail!(settings.problem("run", "`run` is empty"));
    }
    let (arguments, first) = match settings.text("run") {
        Some(script) => (vec!["/bin/sh", "-c", script], first_word(script)),
        None => (words.clone(), Some(words[0].to_owned())),
    };
    let named = settings.texts("tools").into_iter().map(|name| ("tools", name));
    let mut programs: Vec<Tool> = Vec::new();
    for (key, word) in first.iter().map(|word| ("run", word.as_str())).chain(named) {
        if key == "run" && word.contains('/') && !word.starts_with(['/', '~']) {
            inputs.add_program(planner, settings, word)?;
            continue;
        }
        let tool = planner.shared(word, || locate(planner, settings, key, word))?;
        match programs.iter().find(|known| known.name() == tool.name()) {
            None => programs.push((*tool).clone()),
            Some(known) if known.digest() == tool.digest() => {}
            Some(_) => bail!(settings.item_problem(
                key,
                word,
                format_args!("two different tools are named `{}`", tool.name())
            )),
        }
        if key == "tools" && word.contains('/') && !word.starts_with(['/', '~']) {
            inputs.add_program(planner, settings, word)?;
        }
    }
    programs.sort_by(|a, b| a.name().cmp(b.name()));
    Ok((arguments.into_iter().map(str::to_owned).collect(), programs))
}

fn locate(planner: &Planner, settings: &Settings, key: &str, word: &str) -> Result<Tool> {
    let path = if word.contains('/') {
        Some(planner.path(settings, key, word)?)
    } else {
        find_program(word)
    };
    let name = Path::new(word).file_name().and_then(|name| name.to_str());
    let Some((path, name)) = path.filter(|path| path.is_file()).zip(name) else {
        let problem =
            settings.item_problem(key, word, format_args!("the program `{word}` was not found"));
        bail!(
            problem.help(
                "install it, or put its folder on PATH; write ./NAME for a file of the project"
            )
        );
    };
    Tool::program(name, &path, planner.files())
}

/// The program that a shell script starts with, if that can be told without running it.
fn first_word(script: &str) -> Option<String> {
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
        if raw.is_empty() || defines_or_redirects || raw.contains('`') {
            return None;
        }
        if raw == "exec" || raw.split_once('=').is_some_and(|(name, _)| is_name(name)) {
            rest = after;
            continue;
        }
        let is_program = !SHELL_WORDS.contains(&raw) && !raw.contains(['$', '*', '?']);
        return shell_words::split(raw).ok()?.pop().filter(|_| is_program);
    }
}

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
        ] {
            assert_eq!(first_word(script), None, "{script}");
        }
    }
}
