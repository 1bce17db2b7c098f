//! Which kind reads the model that `init` or `inspect` is given, if that goes by the file's ending.

use clap::ArgMatches;
use mlkiln_plan::commands::FileCommands;

use crate::grammar::GRAMMAR;

/// The model among the arguments `ids`, with the commands of the kind that reads such files.
pub fn named_in<'a>(
    given: &'a ArgMatches,
    ids: &[&str],
) -> Option<(&'a str, &'static FileCommands)> {
    let words = ids.iter().filter_map(|id| given.try_get_raw(id).ok()?).flatten();
    let [model] = words.filter_map(|word| word.to_str()).collect::<Vec<_>>()[..] else {
        return None;
    };
    let file = match mlkiln_hub::Spec::parse(model) {
        Some(spec) => spec.ok()?.path()?.to_lowercase(),
        None => model.to_lowercase(),
    };
    let mut commands = GRAMMAR.kinds.iter().filter_map(|kind| kind.commands.model_file.as_ref());
    Some((model, commands.find(|commands| file.ends_with(commands.ending))?))
}

/// Whether the flag `id` was given.
pub fn has_flag(given: &ArgMatches, id: &str) -> bool {
    given.try_get_one::<bool>(id).is_ok_and(|flag| flag == Some(&true))
}
