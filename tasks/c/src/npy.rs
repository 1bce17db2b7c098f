//! NumPy's `.npy` files.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Element, MAX_RANK, Tensor, Type, Walk, strides};

const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's letter and width. It has no `bf16`.
fn code(element: Element) -> String {
    let letter = match element {
        Element::Bool => 'b',
        _ if element.is_float() => 'f',
        _ if element.is_signed() => 'i',
        _ => 'u',
    };
    format!("{letter}{}", element.bytes())
}

/// Reads an array of booleans, integers or floats, in either byte order and either layout.
pub fn read(bytes: &[u8]) -> Result<Tensor> {
    let rest =
        bytes.strip_prefix(MAGIC).context("it is not a .npy file; write one with numpy.save")?;
    let (length, rest) = match rest {
        [1, _, a, b, rest @ ..] => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        _ => bail!("its .npy version is not known"),
    };
    let (header, data) = rest.split_at_checked(length).context("it is cut short")?;
    let header = String::from_utf8_lossy(header).replace('"', "'").replace(' ', "");
    let field = |start: &str, end: char| {
        let value = header.split_once(start).and_then(|(_, rest)| rest.split_once(end));
        value.map(|(value, _)| value).context("its header is damaged, or it holds records")
    };
    let described = field("'descr':'", '\'')?;
    let element =
        Element::ALL.into_iter().find(|&element| described.get(1..) == Some(&code(element)));
    let element = element.with_context(|| format!("its type {described:?} is not supported"))?;
    let extents = field("'shape':(", ')')?.split_terminator(',').map(str::parse);
    let ty =
        Type::new(element, extents.collect::<Result<Vec<_>, _>>().context("its shape is damaged")?);
    ensure!(ty.rank() <= MAX_RANK && ty.is_within_limit(), "its shape is too large");
    let mut data = data.to_vec();
    if described.starts_with('>') {
        data.chunks_mut(element.bytes()).for_each(<[u8]>::reverse);
    }
    let found = data.len();
    let tensor = Tensor::new(ty.clone(), data)
        .with_context(|| format!("{ty} takes {} bytes, but it holds {found}", ty.bytes()))?;
    if !header.contains("'fortran_order':True") {
        return Ok(tensor);
    }
    let steps =
        strides(&Vec::from_iter(ty.shape.iter().rev().copied())).into_iter().rev().collect();
    Ok(tensor.take(&ty.shape, &Walk { start: 0, steps }))
}

/// Writes a tensor; one of `bf16` as `float32`.
pub fn write(tensor: &Tensor) -> Vec<u8> {
    let element =
        if tensor.ty().element == Element::BF16 { Element::F32 } else { tensor.ty().element };
    let shape: String = tensor.ty().shape.iter().map(|extent| format!("{extent},")).collect();
    let header =
        format!("{{'descr': '<{}', 'fortran_order': False, 'shape': ({shape}), }}", code(element));
    let before = MAGIC.len() + 4;
    let width = (before + header.len() + 1).next_multiple_of(64) - before - 1;
    let header = format!("{header:width$}\n");
    let length = (header.len() as u16).to_le_bytes();
    [MAGIC, &[1, 0], &length, header.as_bytes(), tensor.convert(element).bytes()].concat()
}

#[cfg(test)]
mod tests {
    use mlkiln_stablehlo::Number;

    use super::*;

    fn counting(element: Element, shape: &[usize]) -> Tensor {
        Tensor::from_fn(Type::new(element, shape), &mut |index| Number::Integer(index as i128))
    }

    #[test]
    fn what_is_written_is_read_and_no_part_of_it_is() {
        for element in Element::ALL.into_iter().filter(|&element| element != Element::BF16) {
            for shape in [&[][..], &[3], &[2, 0], &[2, 3, 4]] {
                let bytes = write(&counting(element, shape));
                assert_eq!(read(&bytes).unwrap(), counting(element, shape));
                assert!((0..bytes.len()).all(|length| read(&bytes[..length]).is_err()));
            }
        }
    }

    #[test]
    fn column_major_and_big_endian_arrays_are_read() {
        let header = b"{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
        let data = [0, 0, 0, 3, 0, 1, 0, 4, 0, 2, 0, 5];
        let bytes = [MAGIC, &[1, 0, header.len() as u8, 0], header, &data].concat();
        assert_eq!(read(&bytes).unwrap(), counting(Element::I16, &[2, 3]));
    }
}
