//! NumPy's `.npy` files.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Element, MAX_RANK, Tensor, Type, Walk, strides};
use npyz::{DType, Endianness, NpyHeader, Order, TypeStr, WriteOptions, WriterBuilder};

const MAGIC: &[u8] = b"\x93NUMPY";

/// The most bytes before the data. NumPy itself refuses a header of over 10,000.
const MAX_HEADER: usize = 16 << 10;

/// What a file says about its data.
struct Header {
    ty: Type,
    is_big_endian: bool,
    order: Order,
    /// Where the data starts in the file.
    offset: usize,
}

/// NumPy's type for `element`, little-endian. It has no `bf16`.
fn numpy_type(element: Element) -> TypeStr {
    let letter = match element {
        Element::Bool => 'b',
        _ if element.is_float() => 'f',
        _ if element.is_signed() => 'i',
        _ => 'u',
    };
    format!("<{letter}{}", element.bytes()).parse().expect("NumPy has each of these types")
}

impl Header {
    /// Reads the `start` of a file of `size` bytes, and checks that the data has the right length.
    fn read(start: &[u8], size: u64) -> Result<Self> {
        let offset = checked_header_end(start)?;
        let header = NpyHeader::from_reader(&start[..offset]).context("its header is damaged")?;
        let DType::Plain(found) = header.dtype() else { bail!("it holds records, not numbers") };
        let is_it = |ours: TypeStr| {
            (ours.type_char(), ours.size_field()) == (found.type_char(), found.size_field())
        };
        let element = Element::ALL.into_iter().find(|&element| is_it(numpy_type(element)));
        let element = element.with_context(|| format!("its type \"{found}\" is not supported"))?;
        let shape = header.shape().iter().map(|&length| usize::try_from(length));
        let ty = Type::new(element, shape.collect::<Result<Vec<_>, _>>()?);
        ensure!(ty.rank() <= MAX_RANK && ty.is_within_limit(), "its shape is too large");
        let held = size.saturating_sub(offset as u64);
        ensure!(held == ty.bytes() as u64, "{ty} takes {} bytes, but it holds {held}", ty.bytes());
        let is_big_endian = found.endianness() == Endianness::Big;
        Ok(Self { ty, is_big_endian, order: header.order(), offset })
    }
}

/// Where the header ends, if it is safe to give to npyz. That crate allocates any length that a
/// header claims, and its parser recurses on brackets without a limit.
fn checked_header_end(start: &[u8]) -> Result<usize> {
    let rest =
        start.strip_prefix(MAGIC).context("it is not a .npy file; write one with numpy.save")?;
    let (length, rest) = match rest {
        [1, _, a, b, rest @ ..] => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        _ => bail!("its .npy version is not known"),
    };
    let end = start.len() - rest.len() + length;
    ensure!(end <= MAX_HEADER, "its header is damaged: it claims {length} bytes");
    let text = rest.get(..length).context("it is cut short")?;
    // An array of numbers has two: the dictionary's and the shape's.
    let brackets = text.iter().filter(|byte| b"{([".contains(byte)).count();
    ensure!(brackets <= 2, "its header is damaged, or it holds records");
    Ok(end)
}

/// The type of the array in a file of `size` bytes that begins with `start`.
pub(crate) fn read_type(start: &[u8], size: u64) -> Result<Type> {
    Ok(Header::read(start, size)?.ty)
}

/// The most bytes that a file with `count` elements can have.
pub(crate) fn largest_file(count: usize) -> u64 {
    (MAX_HEADER + count * size_of::<f64>()) as u64
}

/// Reads an array of booleans, integers or floats, in either byte order and either layout.
pub fn read(bytes: &[u8]) -> Result<Tensor> {
    let Header { ty, is_big_endian, order, offset } = Header::read(bytes, bytes.len() as u64)?;
    let mut data = bytes[offset..].to_vec();
    if is_big_endian {
        data.chunks_mut(ty.element.bytes()).for_each(<[u8]>::reverse);
    }
    let tensor = Tensor::new(ty.clone(), data).context("it is cut short")?;
    if order == Order::C {
        return Ok(tensor);
    }
    let steps =
        strides(&Vec::from_iter(ty.shape.iter().rev().copied())).into_iter().rev().collect();
    Ok(tensor.take(&ty.shape, &Walk { start: 0, steps }))
}

/// Like [`read`], but a file whose header is wrong is refused before the rest of it is read.
pub fn read_file(path: &Path) -> Result<Tensor> {
    let mut file = fs_err::File::open(path)?;
    let mut bytes = Vec::new();
    file.by_ref().take(MAX_HEADER as u64).read_to_end(&mut bytes)?;
    let metadata = file.metadata()?;
    // A pipe has no length.
    if metadata.is_file() {
        Header::read(&bytes, metadata.len())?;
    }
    file.read_to_end(&mut bytes)?;
    read(&bytes)
}

/// Writes a tensor; one of `bf16` as `float32`.
pub fn write(tensor: &Tensor) -> Vec<u8> {
    let element =
        if tensor.ty().element == Element::BF16 { Element::F32 } else { tensor.ty().element };
    let shape: Vec<_> = tensor.ty().shape.iter().map(|&length| length as u64).collect();
    let options = WriteOptions::new_header_only().dtype(DType::Plain(numpy_type(element)));
    let written = options.shape(&shape).writer(Vec::new()).write_header_only();
    let mut bytes = written.expect("writing to memory cannot fail");
    bytes.extend(tensor.convert(element).bytes());
    bytes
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
    fn a_header_that_claims_too_much_is_refused() {
        let nested = "(".repeat(5000);
        for (shape, why) in [
            ("(1000000,)", "but it holds 0"),
            ("(1099511627776,)", "too large"),
            ("(4294967296, 4294967296, 4294967296)", "too large"),
            ("(99999999999999999999999,)", "damaged"),
            (&nested, "damaged"),
        ] {
            let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n");
            let file = [MAGIC, &[1, 0], &(text.len() as u16).to_le_bytes(), text.as_bytes()];
            let error = read(&file.concat()).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
        let error = read(&[MAGIC, &[2, 0, 255, 255, 255, 255]].concat()).unwrap_err();
        assert!(error.to_string().contains("claims 4294967295 bytes"), "{error}");
    }

    #[test]
    fn column_major_and_big_endian_arrays_are_read() {
        let header = b"{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
        let data = [0, 0, 0, 3, 0, 1, 0, 4, 0, 2, 0, 5];
        let bytes = [MAGIC, &[1, 0, header.len() as u8, 0], header, &data].concat();
        assert_eq!(read(&bytes).unwrap(), counting(Element::I16, &[2, 3]));
    }
}
