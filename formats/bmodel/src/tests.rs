use std::io::{self, Read, Write};

use crate::file::EPOCH;
use crate::schema::{COEFFICIENTS, MODEL, NET, SHAPE, STAGE, SUBNET, Schema, TENSOR};
use crate::table::Value;
use crate::{Bmodel, DynamicProgram, PAGE, Span, Table, combine, differences, write_head};

const ONE_PAGE: Span = Span { start: 0, size: PAGE };

fn table(schema: &'static Schema, fields: Vec<(&str, Value<Span>)>) -> Table<Span> {
    let mut table = Table { schema, values: vec![None; schema.fields.len()] };
    fields.into_iter().for_each(|(field, value)| table.set(field, value));
    table
}

/// The tables of one net, with one input of this `length`.
fn piece(name: &str, length: u64, weights: Span) -> Table<Span> {
    let one = |table| Value::Tables(vec![table]);
    let text = |text: &str| Value::Bytes(text.into());
    let shape = table(&SHAPE, vec![("dim", Value::Bytes(length.to_le_bytes().into()))]);
    let input = table(&TENSOR, vec![("name", text("x")), ("shape", one(shape))]);
    let coefficients = table(&COEFFICIENTS, vec![("binary_coeff", Value::Binaries(vec![weights]))]);
    let stage = table(&STAGE, vec![("input_tensor", one(input)), ("coeff_mem", one(coefficients))]);
    let net = table(&NET, vec![("name", text(name)), ("parameter", one(stage))]);
    table(&MODEL, vec![("chip", text("BM1688")), ("net", one(net))])
}

#[test]
fn nets_of_one_name_become_stages_and_sections_may_lie_beyond_4_gib() {
    let first = Span { start: 0, size: 5 << 30 };
    let second = Span { start: 5 << 30, size: 6 << 30 };
    let pieces = vec![piece("a", 1, first), piece("b", 1, second), piece("a", 2, first)];
    let head = write_head(combine(pieces).unwrap(), 11 << 30).unwrap();

    let bmodel = Bmodel::read(&head[..], head.len() as u64 + (11 << 30)).unwrap();
    let stages: Vec<_> =
        bmodel.nets().into_iter().map(|net| (net.name, net.stages.len())).collect();
    assert_eq!(stages, [("a".into(), 2), ("b".into(), 1)]);
    let weights = &bmodel.root().tables("net")[1].tables("parameter")[0].tables("coeff_mem")[0];
    assert_eq!(weights.binary("binary_coeff"), Some(&second));
    assert_eq!(bmodel.root().bytes("time"), EPOCH);
}

#[test]
fn nets_with_one_name_and_one_shape_do_not_combine() {
    let error = combine(vec![piece("a", 1, ONE_PAGE); 2]).unwrap_err();
    assert!(format!("{error:#}").contains("same shapes"), "{error:#}");
}

#[test]
fn a_difference_is_named_by_its_path_unless_it_is_tolerated() {
    let other = piece("b", 1, Span { start: PAGE, size: PAGE });
    let found = |tolerated| {
        differences(&piece("a", 1, ONE_PAGE), &other, &|_, _, _| Ok(tolerated)).unwrap()
    };
    assert_eq!(found(false), ["net[0].name", "net[0].parameter[0].coeff_mem[0].binary_coeff"]);
    assert_eq!(found(true), ["net[0].name"]);
}

#[test]
fn damage_to_any_byte_of_the_tables_never_panics_and_a_cut_is_named() {
    let head = write_head(piece("a", 1, ONE_PAGE), PAGE).unwrap();
    let length = head.len() as u64 + PAGE;
    let mut refused = 0;
    for (at, flip) in (0..400).flat_map(|at| [(at, 1), (at, 0x10), (at, 0xFF)]) {
        let mut damaged = head.clone();
        damaged[at] ^= flip;
        refused += usize::from(Bmodel::read(&damaged[..], length).map(|b| b.nets()).is_err());
    }
    assert!(refused > 100, "only {refused} were refused");
    let error = Bmodel::read(&head[..], length - 1).unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
}

#[test]
fn gigabytes_of_junk_are_refused_after_64_bytes() {
    const LENGTH: u64 = 8 << 30;
    let head = write_head(piece("a", 1, ONE_PAGE), PAGE).unwrap();
    for (good_bytes, cause) in [(0, "magic number"), (4, "header has"), (8, "above the limit")] {
        let mut junk = head[..good_bytes].chain(io::repeat(0xA7)).take(LENGTH);
        let error = Bmodel::read(&mut junk, LENGTH).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(LENGTH - junk.limit(), 64);
    }

    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"junk").unwrap();
    file.as_file().set_len(LENGTH).unwrap();
    let error = format!("{:#}", Bmodel::open(file.path()).unwrap_err());
    assert!(error.contains(file.path().to_str().unwrap()) && error.contains("magic"), "{error}");
}

/// The program of a sub-net without ports: one transpose of two axes. Its uninitialised bytes are
/// `noise`.
fn dynamic_program(noise: u8) -> Vec<u8> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let parts: [Vec<u8>; 8] = [
        words(&[1]),
        vec![0, 0, 1, 0, 0xff, 0, 0, 0x22, 1, noise, noise, noise, 1, 0, 0, 0],
        words(&[49, 0x1f00_ffff, 62, 1, 0, 0, 0]),
        vec![2; 14],
        words(&[9, 9, 1, 0]),
        vec![noise; 24],
        words(&[1]),
        vec![noise; 4],
    ];
    parts.concat()
}

/// `program` after clearing, as the `binary_ir` of a bmodel of this `version`.
fn cleared(version: &str, mut program: Vec<u8>) -> Vec<u8> {
    let mut sub_net = table(&SUBNET, vec![]);
    sub_net.set_number("ir_len", program.len() as u64);
    let mut root = piece("a", 1, ONE_PAGE);
    root.set("version", Value::Bytes(version.into()));
    let stage = &mut root.tables_mut("net")[0].tables_mut("parameter")[0];
    stage.set("binary_ir", Value::Binaries(vec![ONE_PAGE]));
    stage.set("sub_net", Value::Tables(vec![sub_net]));
    DynamicProgram::all(&root).iter().for_each(|found| found.clear_uninitialised(&mut program));
    program
}

#[test]
fn only_the_uninitialised_bytes_of_a_program_that_is_understood_whole_are_cleared() {
    const KNOWN: &str = "2.2+v1.30.2-20260831";
    let program = dynamic_program(7);
    assert_eq!(cleared(KNOWN, program.clone()), dynamic_program(0));
    assert_eq!(cleared("2.2+v1.31-20261001", program.clone()), program);

    let mut wrong_magic = program.clone();
    wrong_magic[24] = 0;
    let mut wrong_order = program.clone();
    wrong_order[70] = 0;
    let cut = (0..program.len()).map(|length| program[..length].to_vec());
    for malformed in cut.chain([wrong_magic, wrong_order, [&program[..], &[0]].concat()]) {
        assert_eq!(cleared(KNOWN, malformed.clone()), malformed);
    }
}
