//! The cosines and sines of a vision model's blocks, on their way from their table to the heads.
//!
//! Such a block looks a table up for three axes of each token's position, and then cuts, joins and turns
//! the result. In a text all three axes count the tokens, so every entry comes from one row of the table.
//! The operations are therefore carried out once, on the places of that row.

use anyhow::{Context, Result, ensure};

use crate::program::ValueId;
use crate::syntax::Operation;

/// A limit on the entries for one token, far above any real model's.
const MAX_ENTRIES: usize = 1 << 20;

/// A tensor whose entries for each token are values of that token's row.
#[derive(Clone)]
pub(crate) struct Arranged {
    /// The rows.
    pub value: ValueId,
    /// For each entry of one token, in order, its place in the row.
    pub places: Vec<usize>,
    /// The tensor's shape.
    shape: Vec<usize>,
    /// The axis that counts the tokens.
    token_axis: usize,
}

/// The shape of one token's part of a tensor.
fn of_one_token(shape: &[usize], token_axis: usize) -> Result<Vec<usize>> {
    let mut shape = shape.to_vec();
    *shape.get_mut(token_axis).context("it has too few axes")? = 1;
    ensure!(shape.iter().product::<usize>() <= MAX_ENTRIES, "its size is absurd");
    Ok(shape)
}

/// Every index into a tensor of this `shape`, in order.
fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |flat: usize| {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();
        (0..shape.len()).map(|axis| flat / stride(axis) % shape[axis]).collect()
    })
}

impl Arranged {
    /// The tensor of this `shape` that holds each row of `value`, which is `width` long, again and again.
    pub fn new(value: ValueId, width: usize, shape: &[usize], token_axis: usize) -> Result<Self> {
        let entries: usize = of_one_token(shape, token_axis)?.iter().product();
        ensure!(entries.is_multiple_of(width), "its shape does not fit its rows");
        let places = (0..width).cycle().take(entries).collect();
        Ok(Self { value, places, shape: shape.to_vec(), token_axis })
    }

    /// Whether a token's entries all lie along the first axis, and the tokens along the last.
    pub fn is_a_list(&self) -> bool {
        self.token_axis > 0 && self.has_tokens_last() && self.shape[0] == self.places.len()
    }

    pub fn slice(&self, slice: &mut Operation) -> Result<Self> {
        let [offset, ends, steps] = ["offset", "ends", "steps"].map(|name| slice.need_list(name));
        let (offset, ends) = (offset?, ends?);
        ensure!(steps?.iter().all(|step| *step == 1), "it skips values");
        let sizes = ends.iter().zip(&offset).map(|(end, start)| end.saturating_sub(*start));
        ensure!(sizes.eq(slice.shape.iter().copied()), "its shape is not that of its part");
        self.rearranged(&slice.shape, self.token_axis, |index| {
            self.place(&index.iter().zip(&offset).map(|(at, start)| at + start).collect::<Vec<_>>())
        })
    }

    pub fn tile(&self, tile: &mut Operation) -> Result<Self> {
        // The shape says as much.
        tile.need_list("tile")?;
        self.rearranged(&tile.shape, self.token_axis, |index| {
            self.place(
                &index.iter().zip(&self.shape).map(|(at, size)| at % size).collect::<Vec<_>>(),
            )
        })
    }

    pub fn permute(&self, permute: &mut Operation) -> Result<Self> {
        let order = permute.need_list("order")?;
        let new_axis = |axis: usize| order.iter().position(|old| *old == axis);
        let token_axis = new_axis(self.token_axis).context("its order lacks an axis")?;
        self.rearranged(&permute.shape, token_axis, |index| {
            let old = (0..self.shape.len()).map(|axis| index.get(new_axis(axis)?).copied());
            self.place(&old.collect::<Option<Vec<_>>>()?)
        })
    }

    pub fn reshape(&self, reshape: &Operation) -> Result<Self> {
        let token_axis = reshape.shape.len().saturating_sub(1);
        let entries: usize = of_one_token(&reshape.shape, token_axis)?.iter().product();
        ensure!(
            self.has_tokens_last() && entries == self.places.len(),
            "it mixes the values of several tokens"
        );
        Ok(Self { shape: reshape.shape.clone(), token_axis, ..self.clone() })
    }

    /// The result of `concat`, whose operands are `parts`.
    pub fn join(parts: &[Self], concat: &mut Operation) -> Result<Self> {
        let axis: usize = concat.need("axis")?;
        let first = parts.first().context("it has no operands")?;
        let is_alike =
            |part: &Self| (part.value, part.token_axis) == (first.value, first.token_axis);
        ensure!(parts.iter().all(is_alike), "its operands come from several tables");
        first.rearranged(&concat.shape, first.token_axis, |mut index| {
            for part in parts {
                match index.get(axis)?.checked_sub(*part.shape.get(axis)?) {
                    Some(beyond) => index[axis] = beyond,
                    None => return part.place(&index),
                }
            }
            None
        })
    }

    fn has_tokens_last(&self) -> bool {
        self.token_axis + 1 == self.shape.len()
    }

    /// The place in the row of the first token's entry at `index`, if there is such an entry.
    fn place(&self, index: &[usize]) -> Option<usize> {
        let shape = of_one_token(&self.shape, self.token_axis).ok()?;
        let step = |flat, (at, size): (&usize, &usize)| (at < size).then(|| flat * size + at);
        let flat = index.iter().zip(&shape).try_fold(0, step)?;
        (index.len() == shape.len()).then(|| self.places[flat])
    }

    /// The tensor of this `shape` for the same tokens, whose entries have the places that `place` gives.
    fn rearranged(
        &self,
        shape: &[usize],
        token_axis: usize,
        place: impl Fn(Vec<usize>) -> Option<usize>,
    ) -> Result<Self> {
        let one_token = of_one_token(shape, token_axis)?;
        ensure!(
            shape[token_axis] == self.shape[self.token_axis],
            "it changes the number of tokens"
        );
        let places = indices(&one_token).map(place).collect::<Option<_>>();
        let places = places.context("it reaches beyond its operand")?;
        Ok(Self { value: self.value, places, shape: shape.to_vec(), token_axis })
    }
}
