//! Tensors with their values.

use std::fmt;
use std::sync::Arc;

use half::{bf16, f16};

use crate::types::{Element, Type, strides};

/// The value of one element of any type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// An integer or a boolean.
    Integer(i128),
    /// A floating-point number.
    Float(f64),
}

impl Number {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The number's bits as an `element`. Integers wrap; floats round to the nearest, and saturate when they
    /// become integers.
    pub fn to_bits(self, element: Element) -> u64 {
        match (element, self) {
            (Element::Bool, _) => u64::from(self.to_f64() != 0.0),
            (Element::F16, _) => f16::from_f32(round_to_odd(self.to_f64())).to_bits().into(),
            (Element::BF16, _) => bf16::from_f32(round_to_odd(self.to_f64())).to_bits().into(),
            (Element::F32, Self::Integer(value)) => (value as f32).to_bits().into(),
            (Element::F32, Self::Float(value)) => (value as f32).to_bits().into(),
            (Element::F64, _) => self.to_f64().to_bits(),
            (_, Self::Integer(value)) => value as u64,
            (_, Self::Float(value)) => {
                (value as i128).clamp(element.range().0, element.range().1) as u64
            }
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) if f64::from(value as f32) == value => {
                write!(f, "{:?}", value as f32)
            }
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// Narrows so that rounding once more gives what a single rounding would.
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    if f64::from(near) == value || value.is_nan() {
        return near;
    }
    f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > value.abs())) | 1)
}

/// A path through a tensor's elements: where it starts, and how far each dimension moves it.
#[derive(Clone, Debug)]
pub struct Walk {
    /// The first element.
    pub start: i64,
    /// One step for each dimension of the shape that is walked.
    pub steps: Vec<i64>,
}

impl Walk {
    /// Visits a whole tensor in its own order.
    pub fn row_major(shape: &[usize]) -> Self {
        Self { start: 0, steps: strides(shape) }
    }
}

/// Elements in row-major order, little-endian. Clones share them.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    ty: Type,
    data: Arc<Vec<u8>>,
}

impl Tensor {
    /// The tensor with these bytes, if there are as many as the type takes.
    pub fn new(ty: Type, mut data: Vec<u8>) -> Option<Self> {
        if ty.element == Element::Bool {
            data.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        (data.len() == ty.bytes()).then(|| Self { ty, data: Arc::new(data) })
    }

    /// The tensor whose element at each flat index is `value` of that index.
    pub fn from_fn(ty: Type, value: &mut dyn FnMut(usize) -> Number) -> Self {
        let mut data = Vec::with_capacity(ty.bytes());
        for index in 0..ty.count() {
            data.extend(&value(index).to_bits(ty.element).to_le_bytes()[..ty.element.bytes()]);
        }
        Self { ty, data: Arc::new(data) }
    }

    /// A tensor without dimensions.
    pub fn scalar(element: Element, value: Number) -> Self {
        Self::from_fn(Type::new(element, []), &mut |_| value)
    }

    /// The tensor's type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// The tensor's bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.data
    }

    /// The bits of the element at a flat index.
    pub fn bits(&self, index: usize) -> u64 {
        let width = self.ty.element.bytes();
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&self.data[index * width..][..width]);
        u64::from_le_bytes(bytes)
    }

    /// The element at a flat index.
    pub fn get(&self, index: usize) -> Number {
        let bits = self.bits(index);
        let unused = 64 - 8 * self.ty.element.bytes();
        match self.ty.element {
            Element::F16 => Number::Float(f16::from_bits(bits as u16).into()),
            Element::BF16 => Number::Float(bf16::from_bits(bits as u16).into()),
            Element::F32 => Number::Float(f32::from_bits(bits as u32).into()),
            Element::F64 => Number::Float(f64::from_bits(bits)),
            signed if signed.is_signed() => {
                Number::Integer(((bits << unused) as i64 >> unused).into())
            }
            _ => Number::Integer(bits.into()),
        }
    }

    /// The same values in another element type.
    pub fn convert(&self, element: Element) -> Self {
        if element == self.ty.element {
            return self.clone();
        }
        Self::from_fn(Type::new(element, &*self.ty.shape), &mut |index| self.get(index))
    }

    /// The same elements in another shape of the same size.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        let ty = Type::new(self.ty.element, shape);
        assert_eq!(ty.count(), self.ty.count(), "a reshape keeps the number of elements");
        Self { ty, data: self.data.clone() }
    }

    /// The tensor of `shape` that holds the elements along `walk`.
    pub fn take(&self, shape: &[usize], walk: &Walk) -> Self {
        let ty = Type::new(self.ty.element, shape);
        let mut taken = Self { data: Arc::new(vec![0; ty.bytes()]), ty };
        taken.copy(&Walk::row_major(shape), self, walk, shape);
        taken
    }

    /// Writes all of `source` along `walk`.
    pub fn put(&mut self, walk: &Walk, source: &Self) {
        self.copy(walk, source, &Walk::row_major(&source.ty.shape), &source.ty.shape);
    }

    fn copy(&mut self, to: &Walk, source: &Self, from: &Walk, shape: &[usize]) {
        if shape.contains(&0) {
            return;
        }
        let axes = shape.iter().zip(to.steps.iter().zip(&from.steps));
        let axes: Vec<_> = axes.map(|(&extent, (&to, &from))| (extent as i64, to, from)).collect();
        let copy = match self.ty.element.bytes() {
            1 => copy_along::<1>,
            2 => copy_along::<2>,
            4 => copy_along::<4>,
            _ => copy_along::<8>,
        };
        copy(
            Arc::make_mut(&mut self.data).as_mut_slice(),
            to.start,
            &source.data,
            from.start,
            &axes,
        );
    }
}

/// Each axis is an extent, a step in the target and a step in the source.
fn copy_along<const WIDTH: usize>(
    target: &mut [u8],
    to: i64,
    source: &[u8],
    from: i64,
    axes: &[(i64, i64, i64)],
) {
    let (extent, to_step, from_step) = axes.first().copied().unwrap_or((1, 0, 0));
    for (to, from) in (0..extent).map(|index| (to + index * to_step, from + index * from_step)) {
        if axes.len() > 1 {
            copy_along::<WIDTH>(target, to, source, from, &axes[1..]);
        } else {
            target.as_chunks_mut::<WIDTH>().0[to as usize] = source.as_chunks().0[from as usize];
        }
    }
}
