//! Joins the kinds' parts of a command into one command line, and hands the work to them.

use std::marker::PhantomData;

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use mlkiln_plan::commands::{Commands, Host, ModelCommand, Project, Selected, TargetCommand};
use mlkiln_plan::{Kind, Problem};

use crate::grammar::GRAMMAR;

/// Names one field of [`Commands`].
pub trait Slot {
    /// [`TargetCommand`] or [`ModelCommand`].
    type Part: 'static;

    fn part(commands: &Commands) -> Option<&Self::Part>;
}

/// The flags that all kinds together give to a command on targets.
pub struct TargetFlags<S>(ArgMatches, PhantomData<S>);

/// The arguments of a command that one kind has alone.
pub struct ModelFlags<S>(ArgMatches, PhantomData<S>);

fn parts_of<S: Slot>() -> impl Iterator<Item = &'static S::Part> {
    GRAMMAR.kinds.iter().filter_map(|kind| S::part(&kind.commands))
}

fn flags_of<A>(part: &TargetCommand<A>) -> Vec<Arg> {
    // Without a place of its own, a flag is listed in the order in which it joins the command.
    (part.flags)(Command::new("").next_display_order(None)).get_arguments().cloned().collect()
}

/// Adds the flags of each part, and one that several have only once, from a part that shows it.
fn join<A>(command: Command, parts: &[&TargetCommand<A>]) -> Command {
    let mut flags: Vec<_> = parts.iter().flat_map(|part| flags_of(part)).collect();
    flags.sort_by_key(Arg::is_hide_set);
    flags.into_iter().fold(command, |command, flag| {
        let is_known = command.get_arguments().any(|known| known.get_id() == flag.get_id());
        if is_known { command } else { command.arg(flag) }
    })
}

/// A flag that was given although none of the parts in `used` has it.
fn stray_flag<A>(
    given: &ArgMatches,
    all: &[&TargetCommand<A>],
    used: &[&TargetCommand<A>],
) -> Option<Arg> {
    let accepted: Vec<_> = used.iter().flat_map(|part| flags_of(part)).collect();
    all.iter().flat_map(|part| flags_of(part)).find(|flag| {
        given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
            && !accepted.iter().any(|accepted| accepted.get_id() == flag.get_id())
    })
}

impl<A: 'static, S: Slot<Part = TargetCommand<A>>> TargetFlags<S> {
    /// The flags as they are when none is given.
    pub fn none_given() -> Result<Self> {
        Ok(Self(join(Command::new(""), &Self::parts()).try_get_matches_from([""])?, PhantomData))
    }

    /// Whether targets of `kind` have the command.
    pub fn serves(kind: &Kind) -> bool {
        S::part(&kind.commands).is_some()
    }

    /// The kinds that have the command, as in `[llm.NAME] or [c.NAME]` if `suffix` is `.NAME`.
    pub fn kinds(suffix: &str) -> String {
        let kinds = GRAMMAR.kinds.iter().filter(|kind| Self::serves(kind));
        kinds.map(|kind| format!("[{}{suffix}]", kind.name)).collect::<Vec<_>>().join(" or ")
    }

    fn parts() -> Vec<&'static TargetCommand<A>> {
        parts_of::<S>().collect()
    }

    /// Gives each kind its targets among `selected`, and collects their answers.
    pub fn run(
        &self,
        host: &dyn Host,
        project: &mut dyn Project,
        selected: &[Selected],
    ) -> Result<Vec<A>> {
        let targets = project.planner().file().targets();
        let work_of = |kind: &'static Kind| {
            let is_of_kind = |one: &&Selected| targets[one.target].kind.name == kind.name;
            let own: Vec<_> = selected.iter().filter(is_of_kind).cloned().collect();
            Some((S::part(&kind.commands).filter(|_| !own.is_empty())?, own))
        };
        let work: Vec<_> = GRAMMAR.kinds.iter().filter_map(work_of).collect();
        let used: Vec<_> = work.iter().map(|(part, _)| *part).collect();
        if let Some(flag) = stray_flag(&self.0, &Self::parts(), &used) {
            let name = flag.get_long().unwrap_or(flag.get_id().as_str());
            let problem = Problem::new(format_args!("--{name} is for another kind of target"));
            bail!(problem.help("leave it out"));
        }
        work.iter().map(|(part, own)| (part.run)(host, project, own, &self.0)).collect()
    }
}

impl<S: Slot<Part = ModelCommand>> ModelFlags<S> {
    fn part() -> &'static ModelCommand {
        let mut parts = parts_of::<S>();
        match (parts.next(), parts.next()) {
            (Some(only), None) => only,
            _ => panic!("exactly one kind has each command that reads no Build.toml"),
        }
    }

    /// The arguments as they were given.
    pub fn given(&self) -> &ArgMatches {
        &self.0
    }

    /// Hands the command to its kind.
    pub fn run(&self, host: &dyn Host) -> Result<()> {
        (Self::part().run)(host, &self.0)
    }
}

/// Makes `$flags` a set of arguments for clap: `$declare` adds them, and they are kept as parsed.
macro_rules! arguments {
    ($flags:ident, $part:ty, $declare:expr $(, $answer:ident)?) => {
        impl<$($answer: 'static,)? S: Slot<Part = $part>> Args for $flags<S> {
            fn augment_args(command: Command) -> Command {
                $declare(command)
            }

            fn augment_args_for_update(command: Command) -> Command {
                Self::augment_args(command)
            }
        }

        impl<S> FromArgMatches for $flags<S> {
            fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
                Ok(Self(matches.clone(), PhantomData))
            }

            fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
                self.0 = matches.clone();
                Ok(())
            }
        }
    };
}

arguments!(TargetFlags, TargetCommand<A>, |command| join(command, &Self::parts()), A);
arguments!(ModelFlags, ModelCommand, Self::part().flags);

#[cfg(test)]
mod tests {
    use super::*;

    fn flag(name: &'static str) -> Arg {
        Arg::new(name).long(name)
    }

    const TEXT: TargetCommand = TargetCommand {
        flags: |command| command.arg(flag("prompt")).arg(flag("repeat")),
        run: |_, _, _, _| Ok(()),
    };
    const TENSORS: TargetCommand = TargetCommand {
        flags: |command| command.arg(flag("input").default_value("x")).arg(flag("repeat")),
        run: |_, _, _, _| Ok(()),
    };

    fn stray(line: &str, used: &TargetCommand) -> Option<String> {
        let all = [&TEXT, &TENSORS];
        let given = join(Command::new("run"), &all).try_get_matches_from(line.split(' ')).unwrap();
        stray_flag(&given, &all, &[used]).map(|flag| flag.get_id().to_string())
    }

    #[test]
    fn a_flag_that_two_kinds_have_serves_both() {
        assert_eq!(stray("run --repeat 2 --prompt hello", &TEXT), None);
        assert_eq!(stray("run --repeat 2 --input a.npy", &TENSORS), None);
    }

    #[test]
    fn a_flag_of_another_kind_is_found() {
        assert_eq!(stray("run --input a.npy", &TEXT).as_deref(), Some("input"));
        assert_eq!(stray("run --prompt hello", &TENSORS).as_deref(), Some("prompt"));
    }
}
