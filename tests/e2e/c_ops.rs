//! Each family of ops gives the right values, without warnings and under the sanitizers.

use std::collections::BTreeSet;

use mlkiln_c::{Options, Profile, Trial, supported_ops};
use mlkiln_testkit::repository;

use crate::c_models::{STRICT, families, with_module};

fn holds(family: &str) {
    let (_, module) = families().into_iter().find(|(name, _)| name == family).expect("a family");
    let keys = format!("check = true\nflags = {STRICT:?}\nmatrix.profile = ['host', 'portable']");
    let run = with_module(&module, &keys).build(&[]);
    assert_eq!(run.ran().iter().filter(|id| id.ends_with(":check")).count(), 2);

    // A module with checks is not folded, so the folding has to be asked for.
    let options = Options { fold: Some(true), ..Options::new("m", Profile::Host) };
    let folder = tempfile::tempdir().expect("a temporary folder");
    let folded = Trial::compile(&module, &options, &["-O0"], folder.path());
    folded.and_then(|trial| trial.run(&[])).expect("folding keeps the values");
}

macro_rules! families {
    ($($family:ident)*) => {
        $(#[test] fn $family() { holds(stringify!($family)) })*

        #[test]
        fn every_family_has_a_test() {
            let names: Vec<_> = families().into_iter().map(|(name, _)| name).collect();
            assert_eq!(names, [$(stringify!($family)),*]);
        }
    };
}

families!(control floats functions indexing integers precisions products reductions shapes special);

#[test]
fn every_op_is_in_a_family() {
    let text: String = families().into_iter().map(|(_, text)| text).collect();
    let words: BTreeSet<_> = text.split([' ', '"', '(', '\n']).collect();
    assert_eq!(Vec::from_iter(supported_ops().filter(|op| !words.contains(op))), [""; 0]);
}

#[test]
fn the_manual_lists_exactly_the_supported_ops() {
    let manual = std::fs::read_to_string(repository().join("docs/c.md")).unwrap();
    let section = manual.split_once("\n## Ops\n").unwrap().1.split("\n## ").next().unwrap();
    let names = section.lines().filter(|line| line.starts_with('|')).flat_map(|row| {
        row.split('`').skip(1).step_by(2).map(|name| match name.contains(['.', '@']) {
            true => name.to_owned(),
            false => format!("stablehlo.{name}"),
        })
    });
    assert_eq!(BTreeSet::from_iter(names), supported_ops().map(Into::into).collect());
}
