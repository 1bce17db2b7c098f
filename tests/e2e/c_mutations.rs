//! Seeded mutations of modules and arrays never panic, and a module that is accepted is sound C.
//! `MLKILN_FUZZ_CASES` makes the runs longer.

use fastrand::Rng;
use mlkiln_c::{Options, Profile, Trial, generate, npy};

use crate::c_models::{STRICT, array, families};

/// One in so many of the accepted modules is compiled and run.
const COMPILED: usize = 100;

const NUMBERS: &str = "0 1 2 3 4 -1 -2 7 64 65536 1073741824 -1073741824 99999999999999999999";
const TYPES: &str = "i1 i8 ui8 i16 ui32 i32 i64 ui64 f16 bf16 f32 f64";
const MARKS: &str = "[ ] { } ( ) < > \" , : = % # @ ^ ? é \n // -> x dense loc( {-#";

fn cases() -> usize {
    std::env::var("MLKILN_FUZZ_CASES").map_or(1500, |cases| cases.parse().expect("a number"))
}

fn pick<'a>(rng: &mut Rng, words: &'a str) -> &'a str {
    rng.choice(words.split(' ').collect::<Vec<_>>()).expect("there are words")
}

fn mutate(rng: &mut Rng, text: &str) -> String {
    let class = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_alphabetic() || *byte >= 128);
    let pieces =
        text.as_bytes().chunk_by(|a, b| class(a) == class(b) && class(a) != (false, false));
    let mut pieces: Vec<_> = pieces.map(|piece| str::from_utf8(piece).expect("whole")).collect();
    let numbers = (0..pieces.len()).filter(|&at| pieces[at].parse::<u8>().is_ok());
    let number = rng.choice(numbers.collect::<Vec<_>>()).unwrap_or(0);
    let (here, there) = (rng.usize(..pieces.len()), rng.usize(..pieces.len()));
    // Changing every use of a type or an extent keeps a module consistent more often.
    match rng.u8(..8) {
        0 => return text.replace(pick(rng, "i32 f32 i8"), pick(rng, TYPES)),
        1 => {
            return text
                .replace(&format!("{}x", pieces[number]), &format!("{}x", pick(rng, NUMBERS)));
        }
        2 => pieces[here] = pick(rng, MARKS),
        3 => pieces[here] = pieces[there],
        4 => pieces[here] = "",
        _ => pieces[number] = pick(rng, NUMBERS),
    }
    pieces.concat()
}

#[test]
fn no_module_panics_or_gives_unsound_c() {
    let (mut rng, families, mut accepted) = (Rng::with_seed(1), families(), 0);
    for _ in 0..cases() {
        let text = families[rng.usize(..families.len())].1.clone();
        let text = (0..rng.u8(1..3)).fold(text, |text, _| mutate(&mut rng, &text));
        let profile = [Profile::Host, Profile::Portable, Profile::Coral][rng.usize(..3)];
        let options = Options { fold: Some(rng.bool()), ..Options::new("m", profile) };
        let interface = match generate(&text, &options) {
            Ok(generated) => generated.interface,
            Err(error) => {
                assert!(!error.to_string().contains("bug in mlkiln"), "{options:?}\n{text}");
                continue;
            }
        };
        let ends_soon = !text.contains("while") && interface.arena_bytes < 1 << 20;
        accepted += usize::from(ends_soon && profile != Profile::Coral);
        if ends_soon && profile != Profile::Coral && accepted % COMPILED == 0 {
            let folder = tempfile::tempdir().unwrap();
            let trial = Trial::compile(&text, &options, &STRICT, folder.path());
            if let Err(error) = trial.and_then(|trial| trial.run(&[])) {
                assert!(error.to_string().starts_with("check."), "{error:#}\n{options:?}\n{text}");
            }
        }
    }
    assert!(accepted >= COMPILED && accepted < cases());
}

#[test]
fn no_array_panics_and_what_is_read_can_be_written() {
    let sample = npy::write(&array(&[2, 1, 3], |at| at as f64));
    let words = format!("{NUMBERS} True '>i8' '|b1' '<c8' () ( ) , ' é");
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..cases() {
        let mut file = sample.clone();
        for _ in 0..rng.u8(1..4) {
            let (at, word) = (rng.usize(..file.len() - 24), pick(&mut rng, &words).as_bytes());
            match rng.u8(..4) {
                0 => file[at] = rng.u8(..),
                1 => drop(file.splice(at..at + rng.usize(..4), word.iter().copied())),
                _ => file[at..at + word.len()].copy_from_slice(word),
            }
        }
        if let Ok(tensor) = npy::read(&file) {
            assert_eq!(npy::read(&npy::write(&tensor)).unwrap(), tensor);
            accepted += 1;
        }
    }
    assert!(accepted > 0 && accepted < cases());
}
