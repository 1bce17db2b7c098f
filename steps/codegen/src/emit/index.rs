//! Index arithmetic that stays affine wherever the ranges of the loops allow.

use std::fmt;

use mlkiln_stablehlo::strides;

/// A multiple of an `int` variable that lies in `0..extent`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Term {
    name: String,
    extent: i64,
    factor: i64,
}

/// A sum of terms and a constant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    terms: Vec<Term>,
    constant: i64,
}

/// Which element of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Index {
    /// The element's place in row-major order.
    Flat(Affine),
    /// The element's place along each dimension.
    Each(Vec<Affine>),
}

impl Index {
    /// The element of a tensor that has only one.
    pub const ONLY: Self = Self::Flat(Affine::constant(0));

    pub fn flat(&self, shape: &[usize]) -> Affine {
        match self {
            Self::Flat(flat) => flat.clone(),
            Self::Each(each) => each
                .iter()
                .zip(strides(shape))
                .fold(Affine::default(), |sum, (index, stride)| sum.plus(index, stride)),
        }
    }
}

impl Affine {
    pub const fn constant(constant: i64) -> Self {
        Self { terms: Vec::new(), constant }
    }

    pub fn variable(name: impl Into<String>, extent: usize) -> Self {
        let term = Term { name: name.into(), extent: extent as i64, factor: 1 };
        Self { terms: Vec::from_iter((extent > 1).then_some(term)), constant: 0 }
    }

    /// `self + other * factor`.
    pub fn plus(mut self, other: &Self, factor: i64) -> Self {
        self.constant += other.constant * factor;
        for term in &other.terms {
            match self.terms.iter_mut().find(|known| known.name == term.name) {
                Some(known) => known.factor += term.factor * factor,
                None => self.terms.push(Term { factor: term.factor * factor, ..term.clone() }),
            }
        }
        self.terms.retain(|term| term.factor != 0);
        self
    }

    pub fn shifted(&self, by: i64) -> Self {
        Self { terms: self.terms.clone(), constant: self.constant + by }
    }

    /// The name, the extent and the factor of each variable.
    pub fn terms(&self) -> impl Iterator<Item = (&str, usize, i64)> {
        self.terms.iter().map(|term| (&*term.name, term.extent as usize, term.factor))
    }

    /// The value where all variables are 0.
    pub fn start(&self) -> i64 {
        self.constant
    }

    /// The least and the greatest value.
    pub fn range(&self) -> (i64, i64) {
        let reach = self.terms.iter().map(|term| term.factor * (term.extent - 1));
        reach.fold((self.constant, self.constant), |(low, high), by| {
            (low + by.min(0), high + by.max(0))
        })
    }

    /// The quotient and the remainder, if they are affine too.
    pub fn divide(&self, divisor: i64) -> Option<(Self, Self)> {
        let (mut whole, terms): (Vec<_>, _) =
            self.terms.iter().cloned().partition(|term| term.factor % divisor == 0);
        whole.iter_mut().for_each(|term| term.factor /= divisor);
        let rest = Self { terms, constant: self.constant };
        let (low, high) = rest.range();
        let constant = low.div_euclid(divisor);
        (constant == high.div_euclid(divisor))
            .then(|| (Self { terms: whole, constant }, rest.shifted(-constant * divisor)))
    }

    /// A variable, and the length of the runs into which its loop could be cut so that it would
    /// not stand in the way of an affine [division](Self::divide).
    pub fn cut_for(&self, divisor: i64) -> Option<(String, usize)> {
        self.terms.iter().find_map(|Term { name, extent, factor }| {
            let run = divisor / factor;
            let helps = divisor % factor == 0 && (2..*extent).contains(&run) && extent % run == 0;
            helps.then(|| (name.clone(), run as usize))
        })
    }

    /// Whether this is just the variable `name`.
    pub fn is_variable(&self, name: &str) -> bool {
        matches!(&self.terms[..], [term] if term.name == name)
    }

    /// As a C expression that may be an operand of any operator.
    pub fn operand(&self) -> String {
        let text = self.to_string();
        if text.contains([' ', '-']) { format!("({text})") } else { text }
    }
}

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms.iter().map(|Term { name, factor, .. }| match factor.abs() {
            1 => (*factor, name.clone()),
            size => (*factor, format!("{name} * {size}")),
        });
        let constant = (self.constant != 0 || self.terms.is_empty())
            .then(|| (self.constant, self.constant.abs().to_string()));
        for (place, (sign, text)) in terms.chain(constant).enumerate() {
            let signs = if place == 0 { ["", "-"] } else { [" + ", " - "] };
            write!(f, "{}{text}", signs[usize::from(sign < 0)])?;
        }
        Ok(())
    }
}
