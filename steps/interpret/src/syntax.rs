//! Reads the operations of a module as MLIR prints them, one to a line.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

/// A limit on the elements of a value, so that no product of sizes overflows.
const MAX_ELEMENTS: usize = 1 << 48;

/// One line of a module.
pub(crate) struct Operation<'a> {
    /// Such as `top.MatMul`.
    pub kind: &'a str,
    /// The name in its location, or nothing.
    pub name: &'a str,
    pub results: Vec<&'a str>,
    pub operands: Vec<&'a str>,
    /// The values by their names, without their types.
    pub attributes: BTreeMap<&'a str, &'a str>,
    /// The shape of its first result; empty if that is no tensor.
    pub shape: Vec<usize>,
    /// Whether an operand is declared as a tensor of integers.
    pub takes_integers: bool,
}

impl Operation<'_> {
    /// The value of an attribute, which then counts as dealt with.
    pub fn take<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let read = |text: &str| text.parse().ok().with_context(|| format!("{name} is {text}"));
        self.attributes.remove(name).map(read).transpose()
    }

    /// Like [`take`](Self::take), for an attribute that has no default.
    pub fn need<T: FromStr>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.with_context(|| format!("it has no {name}"))
    }

    /// Like [`need`](Self::need), for a list of numbers.
    pub fn need_list(&mut self, name: &str) -> Result<Vec<usize>> {
        let text: String = self.need(name)?;
        let numbers = items(text.trim_matches(['[', ']'])).into_iter().map(str::parse);
        numbers.collect::<Result<_, _>>().with_context(|| format!("{name} is {text}"))
    }
}

/// The kind of each operation in `text`.
pub(crate) fn kinds(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(split).map(|[_, kind, _]| kind)
}

/// The operations of `text`.
pub(crate) fn operations(text: &str) -> Result<Vec<Operation<'_>>> {
    let aliases = text.lines().filter(|line| line.starts_with("#loc"));
    let aliases = aliases.filter_map(|line| line.split_once(" = loc(")).collect();
    let read = |line: &'_ str| format!("cannot read `{}`", line.trim());
    let lines = text.lines().filter_map(|line| Some((line, split(line)?)));
    lines.map(|(line, parts)| operation(parts, &aliases).with_context(|| read(line))).collect()
}

/// The first value that the module returns.
pub(crate) fn first_returned(text: &str) -> Result<&str> {
    let returned = text.lines().find_map(|line| line.trim().strip_prefix("return "));
    returned.and_then(|values| values.split([',', ' ']).next()).context("it returns nothing")
}

/// An operation's results, its kind, and the rest of its line from the operands on.
fn split(line: &str) -> Option<[&str; 3]> {
    let (results, rest) = line.trim().split_once(" = \"")?;
    let (kind, rest) = rest.split_once("\"(")?;
    results.starts_with('%').then_some([results, kind, rest])
}

fn operation<'a>(
    [results, kind, rest]: [&'a str; 3],
    aliases: &HashMap<&str, &'a str>,
) -> Result<Operation<'a>> {
    let (operands, rest) = rest.split_once(')').context("its operands have no end")?;
    let (attributes, types) = rest.rsplit_once(" : (").context("it has no types")?;
    let (taken, given) = types.split_once(") -> ").context("it has no result")?;
    let (given, location) = given.split_once(" loc(").context("it has no location")?;
    let location = aliases.get(location.trim_end_matches(')')).unwrap_or(&location);

    let dimensions = given.split_once("tensor<").and_then(|(_, rest)| rest.split('>').next());
    let dimensions = dimensions.and_then(|text| text.rsplit_once('x')).map(|(sizes, _)| sizes);
    let shape = dimensions.into_iter().flat_map(|sizes| sizes.split('x')).map(str::parse);
    let shape: Vec<usize> = shape.collect::<Result<_, _>>()?;
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    ensure!(count.is_some_and(|count| (1..MAX_ELEMENTS).contains(&count)), "its size is absurd");

    let attributes = items(attributes.trim().trim_start_matches('{').trim_end_matches('}'));
    let attributes = attributes.into_iter().map(|attribute| {
        let (name, value) = attribute.split_once(" = ").unwrap_or((attribute, "true"));
        (name, value.split(" : ").next().unwrap_or(value).trim_matches('"'))
    });
    Ok(Operation {
        kind,
        name: location.split('"').nth(1).unwrap_or_default(),
        results: items(results),
        operands: items(operands),
        attributes: attributes.collect(),
        shape,
        takes_integers: taken.contains("i32>"),
    })
}

/// The parts of `list` between those commas that are outside brackets.
fn items(list: &str) -> Vec<&str> {
    let mut depth = 0i32;
    let separates = |letter| {
        depth += i32::from(letter == '[') - i32::from(letter == ']');
        letter == ',' && depth == 0
    };
    list.split(separates).map(str::trim).filter(|item| !item.is_empty()).collect()
}
