//! The modules of this crate form no circle, and each digest covers all code that it depends on.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Names = BTreeSet<String>;

fn folder() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The top-level module that a path below `src/` belongs to.
fn module_of(path: &Path) -> String {
    let first = path.iter().next().unwrap().to_str().unwrap();
    first.trim_end_matches(".rs").to_owned()
}

/// For each top-level module, the others that its code names.
fn uses() -> BTreeMap<String, Names> {
    let source = folder().join("src");
    let mut uses = BTreeMap::<_, Names>::new();
    for file in walkdir::WalkDir::new(&source).into_iter().map(Result::unwrap) {
        if file.path().extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let module = module_of(file.path().strip_prefix(&source).unwrap());
        let text = fs::read_to_string(file.path()).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let paths = code.flat_map(|line| line.split("crate::").skip(1));
        let names = paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric()).next());
        let others = names.filter(|name| *name != module && *name != "logic");
        uses.entry(module.clone()).or_default().extend(others.map(str::to_owned));
    }
    uses
}

/// For each digest, the top-level modules that it leaves out.
fn left_out() -> BTreeMap<String, Names> {
    let text = fs::read_to_string(folder().join("logic.toml")).unwrap();
    let file: toml::Table = text.parse().unwrap();
    let modules = |digest: &toml::Value| {
        let paths = digest["without"].as_array().unwrap().iter();
        let paths = paths.map(|path| Path::new(path.as_str().unwrap()));
        paths.map(|path| module_of(path.strip_prefix("src").unwrap())).collect()
    };
    let digests = file["digest"].as_table().unwrap();
    digests.iter().map(|(name, digest)| (name.clone(), modules(digest))).collect()
}

#[test]
fn the_modules_form_no_circle() {
    let mut rest = uses();
    assert!(rest["link"].contains("pack"));
    let mut placed = Names::new();
    while let Some((lowest, _)) = rest.iter().find(|(_, used)| used.is_subset(&placed)) {
        let lowest = lowest.clone();
        rest.remove(&lowest);
        placed.insert(lowest);
    }
    assert!(rest.is_empty(), "these are in a circle, above one, or use a re-export: {rest:#?}");
}

#[test]
fn a_digest_covers_every_module_that_its_code_calls() {
    let mut missing = Vec::new();
    for (digest, without) in left_out() {
        for (module, used) in uses().iter().filter(|(module, _)| !without.contains(*module)) {
            missing
                .extend(used.intersection(&without).map(|to| format!("{digest}: {module}->{to}")));
        }
    }
    // A piece calls the linker only if it is to be linked, and it is then keyed on LINKER too.
    assert_eq!(missing, ["COMPILE: compiler->link"]);
}

#[test]
fn an_edit_to_a_check_reruns_no_build_and_one_to_the_packer_only_what_is_packed() {
    let covering = |module: &str| -> Vec<_> {
        let digests = left_out().into_iter().filter(|(_, without)| !without.contains(module));
        digests.map(|(digest, _)| digest).collect()
    };
    assert_eq!(covering("verify"), ["VERIFY"]);
    assert_eq!(covering("pack"), ["LINKER", "PACKER", "TEMPLATE", "UNPACK", "VERIFY"]);
}
