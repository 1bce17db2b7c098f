use super::schema::{COEFFICIENTS, MODEL, NET, SHAPE, STAGE, Schema, TENSOR};
use super::*;

fn table(schema: &'static Schema, fields: Vec<(&str, Value<Section>)>) -> Table<Section> {
    let mut table = Table { schema, values: vec![None; schema.fields.len()] };
    fields.into_iter().for_each(|(field, value)| table.set(field, value));
    table
}

/// A bmodel whose weights are a blob that no store holds.
fn piece(name: &str, length: u64, weights: Blob) -> Table<Section> {
    let one = |table| Value::Tables(vec![table]);
    let text = |text: &str| Value::Bytes(text.into());
    let shape = table(&SHAPE, vec![("dim", Value::Bytes(length.to_le_bytes().into()))]);
    let input = table(&TENSOR, vec![("name", text("x")), ("shape", one(shape))]);
    let section = Value::Binaries(vec![Section { blob: Some(weights), size: weights.size }]);
    let coefficients = table(&COEFFICIENTS, vec![("binary_coeff", section)]);
    let stage = table(&STAGE, vec![("input_tensor", one(input)), ("coeff_mem", one(coefficients))]);
    let net = table(&NET, vec![("name", text(name)), ("parameter", one(stage))]);
    table(&MODEL, vec![("chip", text("BM1688")), ("net", one(net))])
}

fn absent(seed: &str, size: u64) -> Blob {
    Blob { size, ..Blob::of(seed.as_bytes()) }
}

fn store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

#[test]
fn combining_shares_sections_beyond_4_gib_without_reading_them() {
    let (_folder, store) = store();
    let (big, other) = (absent("a", 5 << 30), absent("b", 6 << 30));
    let parts = [piece("a", 1, big), piece("b", 1, other), piece("a", 2, big)];
    let parts = parts.map(|part| edit(&store, &save(&store, part).unwrap()).unwrap());
    let content = save(&store, combine(parts.into()).unwrap()).unwrap();
    assert_eq!(content.sections[1..], [big, other]);

    let bmodel = Bmodel::load(&store, &content).unwrap();
    let stages: Vec<_> =
        bmodel.nets().into_iter().map(|net| (net.name, net.stages.len())).collect();
    assert_eq!(stages, [("a".into(), 2), ("b".into(), 1)]);
    let weights = &bmodel.root.tables("net")[1].tables("parameter")[0].tables("coeff_mem")[0];
    assert_eq!(weights.binary("binary_coeff"), Some(&Span { start: 5 << 30, size: 6 << 30 }));
    assert_eq!(bmodel.root.bytes("time"), EPOCH);
}

#[test]
fn nets_with_one_name_and_one_shape_do_not_combine() {
    let part = piece("a", 1, absent("a", PAGE));
    let error = combine(vec![part.clone(), part]).unwrap_err();
    assert!(format!("{error:#}").contains("same shapes"), "{error:#}");
}

#[test]
fn damage_to_any_byte_of_the_tables_never_panics_and_a_cut_is_named() {
    let (_folder, store) = store();
    let content = save(&store, piece("a", 1, absent("a", PAGE))).unwrap();
    let head = store.read(content.sections[0]).unwrap();
    let parse = |length, head: &[u8]| {
        Bmodel::parse(length, |size| Ok(head.get(..size).context("short")?.to_vec()))
    };
    let mut refused = 0;
    for (at, flip) in (0..400).flat_map(|at| [(at, 1), (at, 0x10), (at, 0xFF)]) {
        let mut damaged = head.clone();
        damaged[at] ^= flip;
        refused += usize::from(parse(content.size(), &damaged).map(|b| b.nets()).is_err());
    }
    assert!(refused > 100, "only {refused} were refused");
    let error = parse(content.size() - 1, &head).unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
}
