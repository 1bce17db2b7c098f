//! All that a Build.toml may hold. A new kind of target is a crate under tasks/ and a line here.

use mlkiln_plan::{Grammar, Kind, Section};

const KINDS: &[Kind] = &[mlkiln_command::KIND];

const SECTIONS: &[Section] = &[];

pub const GRAMMAR: Grammar = Grammar { kinds: KINDS, sections: SECTIONS };
