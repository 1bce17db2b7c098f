//! Seeded mutations of a Build.toml never panic, and each refusal can be shown with its line.
//! `MLKILN_FUZZ_CASES` makes the run longer.

use std::path::Path;

use fastrand::Rng;
use mlkiln_plan::{BuildFile, Grammar, Kind, Problem, Problems, Section, Setting, Type};

const KEYS: &[Setting] = &[
    Setting::new("model", Type::Path, "").required(),
    Setting::new("n", Type::Integer(1, 99), ""),
    Setting::new("chip", Type::Choice(&["a", "b"]), ""),
    Setting::new("pixels", Type::Pair, ""),
    Setting::new("size", Type::Size, ""),
    Setting::new("env", Type::Either(&[Type::Map(&Type::Text), Type::List(&Type::Text)]), ""),
    Setting::new(
        "check",
        Type::Either(&[Type::Flag, Type::Table(&[Setting::new("x", Type::Float, "").required()])]),
        "",
    ),
];

const GRAMMAR: Grammar = Grammar {
    kinds: &[Kind {
        commands: mlkiln_plan::commands::Commands::NONE,
        name: "k",
        about: "",
        keys: KEYS,
        plan: |_, _| anyhow::bail!("never planned"),
    }],
    sections: &[Section { name: "s", about: "", keys: KEYS }],
};

const SAMPLE: &str = r#"[defaults.k]
timeout = "1.5m"
[s]
size = "2 GiB"
[k."é.1"]
model = "out/x/../m"
pixels = "672,896"
check = { x = 1e-4 }
[k."é.1".variant.v]
env = ["A"]
[k."é.1".matrix]
n = [1, 0x2]
chip = ["A", "b"]
env.M = ["x y", "z"]
exclude = [{ n = 1, env = { M = "z" } }, { chip = "b" }]
"#;

const WORDS: [&str; 22] = [
    "[",
    "]",
    "{",
    "}",
    "\"",
    "'''",
    ".",
    ",",
    "=",
    "\n",
    "\r",
    "é",
    "\\u0000",
    "\t",
    "-",
    "nan",
    "1e400",
    "99999999999999999999",
    "matrix",
    "exclude",
    "[]",
    "1979-05-27",
];

fn mutate(rng: &mut Rng) -> String {
    let mut text = SAMPLE.to_owned();
    for _ in 0..rng.u8(1..4) {
        let place = |rng: &mut Rng, length| {
            let start = text.floor_char_boundary(rng.usize(..=text.len()));
            start..text.floor_char_boundary(start + rng.usize(..length))
        };
        let (target, source) = (place(rng, 6), place(rng, 30));
        let insert = if rng.bool() {
            WORDS[rng.usize(..WORDS.len())].to_owned()
        } else {
            text[source].to_owned()
        };
        text.replace_range(target, &insert);
    }
    text
}

#[test]
fn no_mutation_panics() {
    let cases = std::env::var("MLKILN_FUZZ_CASES").map_or(3000, |cases| cases.parse().unwrap());
    let read =
        |text: &str| BuildFile::from_text(Path::new("/project"), "Build.toml", text, GRAMMAR);
    assert_eq!(read(SAMPLE).unwrap().targets().len(), 4);
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..cases {
        let text = mutate(&mut rng);
        match read(&text) {
            Ok(file) => {
                assert!(
                    file.targets().iter().all(|target| !target.name().contains(['/', ':', '\0'])),
                    "{text}"
                );
                accepted += 1;
            }
            Err(error) => {
                let problem = error
                    .downcast_ref::<Problem>()
                    .or_else(|| error.downcast_ref::<Problems>()?.0.first());
                assert!(problem.unwrap().render(&[]).contains("Build.toml"), "{text}");
            }
        }
    }
    assert!(accepted > 0 && accepted < cases);
}
