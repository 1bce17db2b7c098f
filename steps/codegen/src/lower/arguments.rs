//! Checked access to an operation's operands, attributes and regions.

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Attribute, Attributes, MAX_ELEMENTS, Operation, Region, Type};

use crate::program::ValueId;

/// An operation with its operands resolved.
pub struct Arguments<'a> {
    pub operation: &'a Operation,
    pub ids: Vec<ValueId>,
    pub types: Vec<Type>,
}

impl<'a> Arguments<'a> {
    pub fn operands<const N: usize>(&self) -> Result<[ValueId; N]> {
        let found = self.ids.len();
        self.ids[..].try_into().ok().with_context(|| format!("it takes {N} operands, not {found}"))
    }

    /// The first operand and the others.
    pub fn first(&self) -> Result<(ValueId, &[ValueId])> {
        self.ids.split_first().map(|(first, rest)| (*first, rest)).context("it has no operands")
    }

    /// The declared type of the first result.
    pub fn result(&self) -> Result<&'a Type> {
        self.operation.results.first().context("it has no result")
    }

    pub fn regions<const N: usize>(&self) -> Result<&'a [Region; N]> {
        let regions = &self.operation.regions[..];
        regions
            .try_into()
            .ok()
            .with_context(|| format!("it takes {N} regions, not {}", regions.len()))
    }

    pub fn attributes(&self) -> Fields<'a> {
        Fields(&self.operation.attributes)
    }
}

/// Attributes. Each method takes the names that one may have; messages use the last.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Attributes);

impl<'a> Fields<'a> {
    /// The attributes inside one, or these if there is no such one.
    pub fn within(self, names: &[&str]) -> Self {
        match self.0.get(names) {
            Some(Attribute::Table(inner)) => Self(inner),
            _ => self,
        }
    }

    /// A list of integers, which is empty if it is absent.
    pub fn integers(self, names: &[&str]) -> Result<Vec<i64>> {
        let Some(attribute) = self.0.get(names) else { return Ok(Vec::new()) };
        let small = |all: &Vec<i64>| all.iter().all(|n| n.unsigned_abs() <= MAX_ELEMENTS as u64);
        let wrong = || format!("`{}` must hold integers up to {MAX_ELEMENTS}", last(names));
        attribute.integers().filter(small).with_context(wrong)
    }

    pub fn sizes(self, names: &[&str]) -> Result<Vec<usize>> {
        let sizes = self.integers(names)?.into_iter().map(|size| size.try_into().ok());
        sizes.collect::<Option<_>>().with_context(|| format!("`{}` is negative", last(names)))
    }

    pub fn size(self, names: &[&str], default: Option<usize>) -> Result<usize> {
        match (&self.sizes(names)?[..], default) {
            (&[size], _) | (&[], Some(size)) => Ok(size),
            _ => bail!("`{}` must be one integer", last(names)),
        }
    }

    /// `count` integers of at least `least`, which are `default` if they are absent.
    pub fn each(
        self,
        names: &[&str],
        count: usize,
        least: i64,
        default: Option<i64>,
    ) -> Result<Vec<i64>> {
        let mut values = self.integers(names)?;
        if let Some(default) = default.filter(|_| values.is_empty()) {
            values = vec![default; count];
        }
        ensure!(values.len() == count, "`{}` must have {count} items", last(names));
        ensure!(values.iter().all(|&n| n >= least), "`{}` must be at least {least}", last(names));
        Ok(values)
    }

    /// Distinct dimensions of a tensor of `rank`.
    pub fn dimensions(self, names: &[&str], rank: usize) -> Result<Vec<usize>> {
        let dimensions = self.sizes(names)?;
        others(&dimensions, rank).with_context(|| format!("in `{}`", last(names)))?;
        Ok(dimensions)
    }

    pub fn dimension(self, names: &[&str], rank: usize) -> Result<usize> {
        let dimension = self.size(names, None)?;
        ensure!(dimension < rank, "`{}` must be below {rank}", last(names));
        Ok(dimension)
    }

    pub fn float(self, names: &[&str]) -> Option<f64> {
        match self.0.get(names)? {
            Attribute::Number(number) => Some(number.to_f64()),
            Attribute::Dense(_, held) if held.ty().count() == 1 => Some(held.get(0).to_f64()),
            _ => None,
        }
    }
}

fn last<'n>(names: &[&'n str]) -> &'n str {
    names.last().copied().unwrap_or_default()
}

/// The dimensions below `rank` that are not among `dimensions`, which must be distinct.
pub fn others(dimensions: &[usize], rank: usize) -> Result<Vec<usize>> {
    let rest: Vec<_> = (0..rank).filter(|dimension| !dimensions.contains(dimension)).collect();
    let distinct = rest.len() + dimensions.len() == rank;
    ensure!(distinct, "the dimensions {dimensions:?} must be distinct and below {rank}");
    Ok(rest)
}

/// The items of `all` at `places`.
pub fn picked<T: Copy>(all: &[T], places: &[usize]) -> Vec<T> {
    places.iter().map(|&place| all[place]).collect()
}

/// Types as they are shown in messages.
pub fn listed(types: &[Type]) -> String {
    format!("({})", types.iter().map(Type::to_string).collect::<Vec<_>>().join(", "))
}
