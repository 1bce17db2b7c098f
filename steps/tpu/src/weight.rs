//! Where the values of a piece's weights come from. They are referenced, and read only by the node
//! that packs or compiles them.

use std::fmt;
use std::io::{Cursor, Read};
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Blob, Digest, Source, Store};
use serde::{Deserialize, Serialize};

use crate::dtype::DType;

/// The values of one `top.Weight`. Its shape is the one that the MLIR declares.
///
/// Floats of any width serve for an `f32` weight; any other weight needs elements of its own size.
#[derive(Clone)]
pub struct Weight {
    pub(crate) name: String,
    pub(crate) label: String,
    pub(crate) dtype: DType,
    pub(crate) order: Order,
    pub(crate) data: Data,
}

/// The order in which a weight's elements are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    /// Row by row, as the MLIR declares it.
    Rows,
    /// Column by column. The number of columns is given, or else is the last dimension in the MLIR.
    Columns(Option<usize>),
}

type Compute = dyn Fn() -> Result<Vec<u8>> + Send + Sync;
type Open = dyn Fn() -> Result<Box<dyn Read>> + Send + Sync;

/// Where the bytes of a weight are.
#[derive(Clone)]
pub(crate) enum Data {
    /// In a user's file.
    Source(Source),
    /// In the store.
    Stored(Blob),
    /// Made all at once by the function. The digest stands for them in keys.
    Computed(Digest, Arc<Compute>),
    /// So many bytes that are made as they are read, and the digest that stands for them.
    Streamed { recipe: Digest, size: u64, open: Arc<Open> },
}

impl Weight {
    /// The weight whose location in the MLIR is `name`, from a tensor of a checkpoint.
    pub fn tensor(name: impl Into<String>, dtype: DType, source: Source) -> Self {
        Self::new(name.into(), dtype, Data::Source(source))
    }

    /// A weight that is in memory already.
    pub fn bytes(name: impl Into<String>, dtype: DType, bytes: impl Into<Arc<[u8]>>) -> Self {
        let bytes = bytes.into();
        Self::computed(name, dtype, Digest::of(&bytes), move || Ok(bytes.to_vec()))
    }

    /// A weight that is made when it is needed, such as a rotary table or an unpacked AWQ matrix.
    ///
    /// `recipe` stands for the result in keys: it must cover all that `compute` reads, and the
    /// digest of its code. `compute` must read files through a [`Source`] only.
    pub fn computed(
        name: impl Into<String>,
        dtype: DType,
        recipe: Digest,
        compute: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(name.into(), dtype, Data::Computed(recipe, Arc::new(compute)))
    }

    /// Like [`computed`](Self::computed), for `size` bytes that are made as they are read.
    pub fn streamed(
        name: impl Into<String>,
        dtype: DType,
        recipe: Digest,
        size: u64,
        open: impl Fn() -> Result<Box<dyn Read>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(name.into(), dtype, Data::Streamed { recipe, size, open: Arc::new(open) })
    }

    /// Says that the data holds the transpose of the MLIR's matrix, as a checkpoint's linears do.
    pub fn transposed(mut self) -> Self {
        self.order = Order::Columns(None);
        self
    }

    /// Sets what messages call it, such as its name and file in the checkpoint. Not part of keys.
    pub fn labelled(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// The name of its `top.Weight`, which the MLIR writes as `loc("NAME")`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Stands for the values in a key.
    pub fn digest(&self) -> Digest {
        let data = match &self.data {
            Data::Source(source) => source.digest(),
            Data::Stored(blob) => blob.digest,
            Data::Computed(recipe, _) | Data::Streamed { recipe, .. } => *recipe,
        };
        Digest::of_value("weight", &(self.dtype, self.order, data))
    }

    pub(crate) fn new(name: String, dtype: DType, data: Data) -> Self {
        Self { label: name.clone(), name, dtype, order: Order::Rows, data }
    }

    /// A reader of the elements, and their length in bytes.
    pub(crate) fn open(&self, store: &Store) -> Result<(Box<dyn Read>, u64)> {
        Ok(match &self.data {
            Data::Source(source) => (Box::new(source.reader()?), source.size()),
            Data::Stored(blob) => (Box::new(store.reader(*blob)?), blob.size),
            Data::Streamed { size, open, .. } => (open()?, *size),
            Data::Computed(_, compute) => {
                let bytes = compute()?;
                let size = bytes.len() as u64;
                (Box::new(Cursor::new(bytes)), size)
            }
        })
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Weight({}, {:?}, {:?})", self.name, self.dtype, self.order)
    }
}
