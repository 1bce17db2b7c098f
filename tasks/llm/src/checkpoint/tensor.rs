//! One tensor of a model, whose values are stored as they are or are computed as they are read.
//!
//! A computed tensor is made a band of rows at a time, so it is never whole in memory or on disk.

use std::io::{self, Cursor, Read};
use std::sync::Arc;

use anyhow::Result;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};
use mlkiln_cache::{Digest, Source};
use mlkiln_checkpoint::adapter::merge::{Update, stretch_rows};
use mlkiln_checkpoint::safetensors::Dtype;
use mlkiln_gguf::Kind;
use serde::Serialize;

/// About how many values a band holds. With their float32 copy they fit a second-level cache.
const BAND_VALUES: u64 = 32 << 10;
/// A band has a multiple of this many rows, which are merged at once.
const BAND_ROWS: u64 = 4;

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name that the tensor is stored under.
    pub name: Arc<str>,
    /// The type of the tensor's elements.
    pub dtype: Dtype,
    /// The tensor's dimensions.
    pub shape: Vec<u64>,
    /// The stored bytes. They are the elements only if there is no `recipe`.
    pub source: Source,
    /// The file that holds it, for messages.
    pub file: Arc<str>,
    /// How the elements are computed.
    pub recipe: Option<Arc<Recipe>>,
}

/// How a tensor's elements come from stored bytes.
#[derive(Debug)]
pub enum Recipe {
    /// From a GGUF file's blocks.
    Blocks(Blocks, BlockPart),
    /// From another tensor and an adapter, in float32 and then rounded once.
    Merged(Box<Merge>),
}

/// The stored form of a tensor that is read in blocks. A float is a block of one value.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Blocks {
    pub kind: Kind,
    /// The values of a row.
    pub width: u64,
    /// The rows of a head, if those of its two halves alternate and must be put back in order.
    pub interleaved: Option<u64>,
}

/// What is taken of [`Blocks`].
#[derive(Clone, Copy, Debug, Serialize)]
pub enum BlockPart {
    Values,
    /// The codes, in so many bits, as compressed-tensors packs them.
    Codes(u64),
    Scales,
}

/// A matrix and the LoRA that changes it. The shapes fit each other.
#[derive(Debug)]
pub struct Merge {
    pub base: Tensor,
    pub a: Tensor,
    pub b: Tensor,
    /// DoRA's length of each row.
    pub magnitudes: Option<Tensor>,
    pub scale: f32,
    /// Whether the change is the transpose of B times A, as an embedding's is.
    pub is_transposed: bool,
}

type Bands<T> = Box<dyn Iterator<Item = io::Result<Vec<T>>>>;

impl Tensor {
    /// Stands for the elements in a key.
    pub fn digest(&self) -> Digest {
        let logic = crate::logic::CHECKPOINT;
        match self.recipe.as_deref() {
            None => self.source.digest(),
            Some(Recipe::Blocks(blocks, part)) => {
                Digest::of_value("blocks", &(logic, blocks, part, self.source.digest()))
            }
            Some(Recipe::Merged(merge)) => {
                let Merge { base, a, b, magnitudes, scale, is_transposed } = &**merge;
                let tensors = [base, a, b].into_iter().chain(magnitudes);
                let tensors: Vec<_> = tensors.map(|t| (t.dtype, &t.shape, t.digest())).collect();
                Digest::of_value("merged", &(logic, self.dtype, tensors, scale, is_transposed))
            }
        }
    }

    /// The bytes of all elements.
    pub fn size(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.width()
    }

    /// The quantised type of the GGUF blocks that the values come from.
    pub fn quantised_as(&self) -> Option<Kind> {
        match self.recipe.as_deref()? {
            Recipe::Blocks(Blocks { kind, .. }, _) => {
                (kind.values_per_block() > 1).then_some(*kind)
            }
            Recipe::Merged(merge) => merge.base.quantised_as(),
        }
    }

    /// Streams the elements. The read that reaches the end fails if the stored bytes have changed.
    pub fn reader(&self) -> Result<Box<dyn Read>> {
        let dtype = self.dtype;
        let bands: Bands<u8> = match self.recipe.as_deref() {
            None => return Ok(Box::new(self.source.reader()?)),
            Some(&Recipe::Blocks(blocks, part @ (BlockPart::Codes(_) | BlockPart::Scales))) => {
                Box::new(blocks.bands(&self.source)?.map(move |band| {
                    let (band, mut taken) = (band?, Vec::new());
                    match part {
                        BlockPart::Codes(bits) => blocks.kind.codes(&band, bits, &mut taken),
                        _ => blocks.kind.scales(&band, &mut taken),
                    }
                    Ok(taken)
                }))
            }
            Some(_) => Box::new(self.floats()?.map(move |band| Ok(rounded(&band?, dtype)))),
        };
        Ok(Box::new(BandReader { bands, band: Cursor::default() }))
    }

    /// The bytes of all elements, checked.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(self.size())?];
        self.reader()?.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The values of a tensor of floats, in bands of whole rows. Computed ones are not yet rounded.
    pub fn floats(&self) -> Result<Bands<f32>> {
        let blocks = match self.recipe.as_deref() {
            Some(Recipe::Merged(merge)) => return merge.bands(),
            Some(Recipe::Blocks(blocks, _)) => *blocks,
            None => {
                let kind = match self.dtype {
                    Dtype::BF16 => Kind::BF16,
                    Dtype::F16 => Kind::F16,
                    _ => Kind::F32,
                };
                Blocks { kind, width: self.shape.last().copied().unwrap_or(1), interleaved: None }
            }
        };
        Ok(Box::new(blocks.bands(&self.source)?.map(move |band| {
            let mut values = Vec::new();
            blocks.kind.decode(&band?, &mut values);
            Ok(values)
        })))
    }

    /// All values of a tensor of floats.
    pub fn all_floats(&self) -> Result<Vec<f32>> {
        Ok(self.floats()?.collect::<io::Result<Vec<_>>>()?.concat())
    }
}

/// `values` as the bytes of a float type, each rounded to the nearest.
pub fn rounded(values: &[f32], dtype: Dtype) -> Vec<u8> {
    fn bytes<T: Copy, const N: usize>(values: &[T], of: impl Fn(T) -> [u8; N]) -> Vec<u8> {
        values.iter().map(|&value| of(value)).collect::<Vec<_>>().into_flattened()
    }
    match dtype {
        Dtype::BF16 => bytes(values, |value| bf16::from_f32(value).to_le_bytes()),
        Dtype::F16 => bytes(&Vec::<f16>::from_f32_slice(values), f16::to_le_bytes),
        _ => bytes(values, f32::to_le_bytes),
    }
}

impl Blocks {
    /// The stored bytes in bands of whole rows, which are in order.
    fn bands(self, source: &Source) -> Result<Bands<u8>> {
        let row = self.kind.size(self.width) as usize;
        let rows = (BAND_VALUES / self.width.max(1)).max(1).next_multiple_of(BAND_ROWS);
        let size = self.interleaved.unwrap_or(rows) * row as u64;
        let mut left = source.size();
        let mut reader = source.reader()?;
        let mut next = move || {
            let mut band = vec![0; left.min(size) as usize];
            left -= band.len() as u64;
            reader.read_exact(&mut band)?;
            if self.interleaved.is_some() {
                let half = |first| band.chunks(row).skip(first).step_by(2);
                band = half(0).chain(half(1)).collect::<Vec<_>>().concat();
            }
            Ok(band)
        };
        Ok(Box::new((0..source.size().div_ceil(size.max(1))).map(move |_| next())))
    }
}

impl Merge {
    fn bands(&self) -> Result<Bands<f32>> {
        let rank = self.a.shape[0] as usize;
        let (a, b) = (self.a.all_floats()?, self.b.all_floats()?);
        let [left, right] = match self.is_transposed {
            true => [transposed(&a, rank), transposed(&b, b.len() / rank)],
            false => [b, a],
        };
        let magnitudes = self.magnitudes.as_ref().map(Tensor::all_floats).transpose()?;
        let scale = self.scale;
        let mut rows = 0..0;
        Ok(Box::new(self.base.floats()?.map(move |band| {
            let mut band = band?;
            rows = rows.end..rows.end + band.len() / (right.len() / rank);
            let left = &left[rows.start * rank..rows.end * rank];
            Update { left, right: &right, rank, scale }.add_to(&mut band);
            if let Some(magnitudes) = &magnitudes {
                stretch_rows(&mut band, &magnitudes[rows.clone()]);
            }
            Ok(band)
        })))
    }
}

/// The transpose of a matrix of so many `rows`.
fn transposed(matrix: &[f32], rows: usize) -> Vec<f32> {
    let width = matrix.len() / rows;
    (0..width).flat_map(|column| matrix[column..].iter().step_by(width).copied()).collect()
}

/// Bands of bytes as one stream.
struct BandReader {
    bands: Bands<u8>,
    band: Cursor<Vec<u8>>,
}

impl Read for BandReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.band.position() == self.band.get_ref().len() as u64 {
            self.band = Cursor::new(self.bands.next().transpose()?.unwrap_or_default());
        }
        self.band.read(buffer)
    }
}
