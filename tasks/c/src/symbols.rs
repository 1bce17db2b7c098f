//! The key `symbol_prefix`, and the rule that the C of all targets can be linked into one program.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use mlkiln_codegen::{Options, Profile};
use mlkiln_plan::{Planner, Settings};

const KEY: &str = "symbol_prefix";

/// The targets whose macros start with each prefix. Macros are in capitals, so case is no difference.
struct Owners(HashMap<String, Vec<String>>);

/// The target's `symbol_prefix`, after checking that no other target has the same symbols.
pub fn read_prefix(planner: &Planner, settings: &Settings) -> Result<Option<String>> {
    let symbol = symbol_of(settings);
    if let Some(written) = settings.text(KEY) {
        let message = format!("`{written}` cannot start the names in C");
        let help = "use ASCII letters, digits and `_`, start with a letter, and not with `mk_`";
        ensure!(prefix_of(settings) == Some(&symbol), settings.problem(KEY, message).help(help));
    }
    let owners = planner.shared("", || {
        let mut owners = HashMap::<_, Vec<_>>::new();
        let targets = planner.file().targets().iter().filter(|target| target.kind.name == "c");
        for target in targets.filter(|target| has_own_symbols(&target.settings)) {
            let macros = symbol_of(&target.settings).to_uppercase();
            owners.entry(macros).or_default().push(target.name().to_owned());
        }
        Ok(Owners(owners))
    })?;
    let name = settings.name();
    let sharers = owners.0.get(&symbol.to_uppercase()).filter(|_| has_own_symbols(settings));
    if let Some(other) = sharers.into_iter().flatten().find(|other| *other != name) {
        let message = format!(
            "the C symbols of `{name}` and `{other}` collide: both define `{}_ARENA_BYTES` and the like",
            symbol.to_uppercase()
        );
        bail!(settings.problem(KEY, message).help("give one of them its own `symbol_prefix`"));
    }
    Ok(prefix_of(settings).map(Into::into))
}

/// The written prefix, without the `_` that follows it in every name anyway.
fn prefix_of(settings: &Settings) -> Option<&str> {
    settings.text(KEY).map(|written| written.strip_suffix('_').unwrap_or(written))
}

fn symbol_of(settings: &Settings) -> String {
    let symbol_prefix = prefix_of(settings).map(Into::into);
    Options { symbol_prefix, ..Options::new(settings.name(), Profile::Host) }.symbol()
}

/// A model for Coral is a whole program, which is linked with no other.
fn has_own_symbols(settings: &Settings) -> bool {
    settings.text("profile").and_then(Profile::named) != Some(Profile::Coral)
}
