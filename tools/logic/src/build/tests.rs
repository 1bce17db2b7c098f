use std::fs;

use super::constants;

const FILES: &[(&str, &str)] = &[
    (
        "logic.toml",
        "[digest.PACKER]\nabout = 'Packs.'\nwithout = ['src/check']\ncrates = ['deep']\n\
         [digest.CHECK]\nabout = 'Checks.'\n[exempt]\n'src/keys.rs' = 'Only help texts.'",
    ),
    (
        "Cargo.lock",
        "package = [{ name = 'mlkiln-x', version = '0.1.0', dependencies = ['half', 'clap'] },\
         { name = 'half', version = '2.0.0' }, { name = 'clap', version = '4.0.0' },\
         { name = 'deep', version = '3.0.0' }]",
    ),
    (
        "src/pack.rs",
        "//! Packs.\n/// Rounds.\nfn round(x: f32) -> f32 { /* even */ half::round(x - -1.0) }\n\
         #[cfg(test)]\nmod tests { fn case() { clap::one() } }\nconst AFTER: &str = \"a // b\";",
    ),
    ("src/launch.sh", "exec compiler"),
    ("src/tests.rs", "fn case() {}"),
    ("src/check/mod.rs", "fn check() {}"),
    ("src/keys.rs", "const HELP: &str = \"help\";"),
];

/// The lines of CHECK's and PACKER's digests, after replacing `from` by `to` in `file`.
fn digests(file: &str, from: &str, to: &str) -> anyhow::Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    for (path, text) in FILES {
        assert!(*path != file || text.contains(from), "{file} has no {from:?}");
        let text = if *path == file { text.replace(from, to) } else { (*text).to_owned() };
        fs::create_dir_all(folder.path().join(path).parent().unwrap())?;
        fs::write(folder.path().join(path), text)?;
    }
    let text = constants(folder.path(), "mlkiln-x")?;
    Ok(text.lines().filter(|line| line.contains("own:")).map(str::to_owned).collect())
}

#[test]
fn only_what_can_change_an_output_changes_a_digest() {
    let before = digests("", "", "").unwrap();
    let (neither, only_check, both) = ([false, false], [true, false], [true, true]);
    for (file, from, to, expected) in [
        ("src/pack.rs", "Packs.", "Packs weights.", neither),
        ("src/pack.rs", "/// Rounds.\n", "", neither),
        ("src/pack.rs", "/* even */", "// odd\n\n", neither),
        ("src/pack.rs", "clap::one()", "two()", neither),
        ("src/tests.rs", "case", "other", neither),
        ("src/keys.rs", "help", "more help", neither),
        ("Cargo.lock", "4.0.0", "4.1.0", neither),
        ("Cargo.lock", "0.1.0", "0.2.0", neither),
        ("src/check/mod.rs", "{}", "{ panic!() }", only_check),
        ("src/pack.rs", "1.0", "2.0", both),
        ("src/pack.rs", "(x - -1.0)", "(x) - -1.0", both),
        ("src/pack.rs", "a // b", "a // c", both),
        ("src/launch.sh", "exec", "nice", both),
        ("Cargo.lock", "2.0.0", "2.0.1", both),
        ("Cargo.lock", "3.0.0", "3.0.1", [false, true]),
    ] {
        let after = digests(file, from, to).unwrap();
        assert_eq!([0, 1].map(|at| before[at] != after[at]), expected, "{file}: {from} -> {to}");
    }
}

#[test]
fn code_that_escapes_every_digest_fails_the_build() {
    for (file, from, to, message) in [
        ("logic.toml", "'Checks.'", "'Checks.'\nwithout = ['src/check']", "is in no digest"),
        ("logic.toml", "Only help texts.", "", "gives no reason"),
        ("logic.toml", "src/keys.rs", "src/gone.rs", "does not exist"),
        ("src/pack.rs", "half::", "mlkiln_bmodel::", "name a digest of that crate"),
    ] {
        let error = format!("{:#}", digests(file, from, to).unwrap_err());
        assert!(error.contains(message), "{error}");
    }
}
