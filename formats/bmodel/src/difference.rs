//! The fields in which two bmodels differ.

use anyhow::Result;

use crate::table::{Table, Value};

/// Says whether two binary sections that are not equal, in the field of this name, count as equal.
type Tolerate<'a, B> = &'a dyn Fn(&str, &B, &B) -> Result<bool>;

/// The paths of the fields in which `a` and `b` differ, such as `net[0].parameter[0].ctx_size`.
/// `tolerate` is asked about each field that has one binary section in both, and not the same one.
pub fn differences<B: PartialEq>(
    a: &Table<B>,
    b: &Table<B>,
    tolerate: Tolerate<B>,
) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for ((field, _), pair) in a.schema.fields.iter().zip(a.values.iter().zip(&b.values)) {
        let same = match pair {
            (None, None) => true,
            (Some(Value::Bytes(a)), Some(Value::Bytes(b))) => a == b,
            (Some(Value::Binaries(a)), Some(Value::Binaries(b))) => match (&a[..], &b[..]) {
                _ if a == b => true,
                ([a], [b]) => tolerate(field, a, b)?,
                _ => false,
            },
            (Some(Value::Tables(a)), Some(Value::Tables(b))) if a.len() == b.len() => {
                for (index, (a, b)) in a.iter().zip(b).enumerate() {
                    let within = differences(a, b, tolerate)?;
                    found.extend(within.iter().map(|path| format!("{field}[{index}].{path}")));
                }
                true
            }
            _ => false,
        };
        if !same {
            found.push((*field).to_owned());
        }
    }
    Ok(found)
}
