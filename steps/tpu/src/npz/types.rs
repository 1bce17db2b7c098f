//! NumPy's names for the element types.

use anyhow::{Context, Result};

use crate::dtype::DType;

const NAMES: [(DType, &str); 8] = [
    (DType::F32, "<f4"),
    (DType::F16, "<f2"),
    (DType::U8, "|u1"),
    (DType::I8, "|i1"),
    (DType::U16, "<u2"),
    (DType::I16, "<i2"),
    (DType::U32, "<u4"),
    (DType::I32, "<i4"),
];

pub(super) fn to_numpy(dtype: DType) -> Result<npyz::DType> {
    let known = NAMES.iter().find(|(known, _)| *known == dtype);
    let (_, name) = known.with_context(|| format!("NumPy has no type {dtype:?}"))?;
    Ok(npyz::DType::Plain(name.parse()?))
}

pub(super) fn from_numpy(dtype: &npyz::DType) -> Result<DType> {
    let quoted = dtype.descr();
    let known = NAMES.iter().find(|(_, name)| *name == quoted.trim_matches('\''));
    Ok(known.with_context(|| format!("the compiler takes no weights of type {quoted}"))?.0)
}
