//! Whether two stored bmodels are the same model.

use anyhow::Result;
use mlkiln_cache::{Content, Store};

use crate::bmodel::edit;
use crate::section::Section;

/// The compiler leaves bytes of a `binary_ir` uninitialised, and they are cleared only for a known
/// version of it. Up to 141 have been seen to differ in a block.
const IR_NOISE_BYTES: usize = 200;

/// The fields in which `a` and `b` differ, but for what differs between two runs of the compiler.
pub(super) fn differences(store: &Store, a: &Content, b: &Content) -> Result<Vec<String>> {
    mlkiln_bmodel::differences(&edit(store, a)?, &edit(store, b)?, &|field, a, b| {
        Ok(field == "binary_ir" && differ_only_by_noise(store, a, b)?)
    })
}

fn differ_only_by_noise(store: &Store, a: &Section, b: &Section) -> Result<bool> {
    if a.size != b.size {
        return Ok(false);
    }
    let first = store.read_content(&a.content())?;
    let second = store.read_content(&b.content())?;
    Ok(first.iter().zip(&second).filter(|(a, b)| a != b).count() <= IR_NOISE_BYTES)
}
