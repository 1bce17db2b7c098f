//! Whether two stored bmodels are the same model.

use anyhow::Result;
use mlkiln_cache::{Content, Store};

use super::table::{Table, Value};
use super::{Section, edit};

/// The compiler leaves bytes of a `binary_ir` uninitialised: up to 141 have been seen to differ.
const IR_NOISE_BYTES: usize = 200;

/// The fields in which `a` and `b` differ, but for what differs between two runs of the compiler.
pub(crate) fn differences(store: &Store, a: &Content, b: &Content) -> Result<Vec<String>> {
    let mut found = Vec::new();
    compare(store, &edit(store, a)?, &edit(store, b)?, "", &mut found)?;
    Ok(found)
}

fn compare(
    store: &Store,
    a: &Table<Section>,
    b: &Table<Section>,
    prefix: &str,
    found: &mut Vec<String>,
) -> Result<()> {
    for ((field, _), pair) in a.schema.fields.iter().zip(a.values.iter().zip(&b.values)) {
        let same = match pair {
            (None, None) => true,
            (Some(Value::Bytes(a)), Some(Value::Bytes(b))) => a == b,
            (Some(Value::Binaries(a)), Some(Value::Binaries(b))) => match (&a[..], &b[..]) {
                _ if a == b => true,
                ([a], [b]) if *field == "binary_ir" => only_noise(store, a, b)?,
                _ => false,
            },
            (Some(Value::Tables(a)), Some(Value::Tables(b))) if a.len() == b.len() => {
                for (index, (a, b)) in a.iter().zip(b).enumerate() {
                    compare(store, a, b, &format!("{prefix}{field}[{index}]."), found)?;
                }
                true
            }
            _ => false,
        };
        if !same {
            found.push(format!("{prefix}{field}"));
        }
    }
    Ok(())
}

fn only_noise(store: &Store, a: &Section, b: &Section) -> Result<bool> {
    let Some((first, second)) = a.blob.zip(b.blob).filter(|_| a.size == b.size) else {
        return Ok(false);
    };
    let (first, second) = (store.read(first)?, store.read(second)?);
    Ok(first.iter().zip(&second).filter(|(a, b)| a != b).count() <= IR_NOISE_BYTES)
}
