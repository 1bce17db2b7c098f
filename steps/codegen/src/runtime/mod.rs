//! The support functions that generated C calls. Only those that it does call are written out.
//!
//! They stand in the `.c.in` files beside this one, each after a line `//: NAME TYPES`. The name
//! `mk_NAME_TYPE` asks for one, with `$T` as the C type, `$S` as the type's name, `$U` as the
//! unsigned type of its width, `$W` as an unsigned type that is not promoted to `int`, and `$BITS`,
//! `$MIN` and `$MAX`. With `-` for its types it is just `mk_NAME`. With `vectors`, it is
//! `mk_NAME_SET` for each of the [sets of vector instructions](VECTOR_SETS), and with the names of
//! sets for just those.

use std::collections::HashSet;

use anyhow::{Context, Result};
use mlkiln_stablehlo::{Element, Number};

use crate::dialect::{c_type, initialiser};
use crate::options::Profile;

const COMMON: &str = include_str!("common.c.in");
const HOSTED: &str = include_str!("hosted.c.in");
const CORAL: &str = include_str!("coral.c.in");
const CORAL_VECTORS: &str = include_str!("coral_vectors.c.in");
const HOST: &str = include_str!("host.c.in");
const X86_INTEGERS: &str = include_str!("x86_integers.c.in");
const X86_QUADS: &str = include_str!("x86_quads.c.in");
const PRODUCT: &str = include_str!("product.c.in");
const INTEGER_PRODUCT: &str = include_str!("integer_product.c.in");

/// What a template for `vectors` is expanded with: the set's name, the condition under which it
/// can be compiled, the attribute that turns it on, the sums in a vector, and the vectors in a
/// row of a tile.
const VECTOR_KEYS: [&str; 5] = ["$V", "$AVAILABLE", "$TARGET ", "$LANES", "$WIDTH"];
const VECTOR_SETS: [[&str; 5]; 5] = [
    ["baseline", "1", "", "MK_LANES", "2"],
    ["avx2", "MK_X86", "MK_AVX2 ", "8", "2"],
    ["avx512", "MK_X86", "MK_AVX512 ", "16", "4"],
    ["avxvnni", "MK_KNOWS_AVXVNNI", "MK_AVXVNNI ", "8", "2"],
    ["avx512vnni", "MK_KNOWS_AVX512VNNI", "MK_AVX512VNNI ", "16", "4"],
];

/// The functions of the C library, by our name and by theirs for `double`.
#[rustfmt::skip]
const LIBRARY: &[&str] = &[
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "cos", "cosh",
    "erf", "erfc", "exp", "expm1", "fabs", "floor", "fmod", "lgamma", "log", "log1p", "pow", "rint",
    "round", "sin", "sinh", "sqrt", "tan", "tanh",
];

/// `<stdint.h>` of a cross compiler without a C library works only with `-ffreestanding`.
pub const FREESTANDING_TYPES: &str = "\
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
";

/// The identifiers and numbers in C text.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| !is_word(c)).filter(|word| !word.is_empty())
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The definitions that `code` needs, and `code` with the C library's names where those serve.
pub fn link(code: &str, profile: Profile) -> Result<(String, String)> {
    let mut linker = Linker { profile, defined: HashSet::new(), text: String::new() };
    linker.define("mk_prelude")?;
    let code = linker.resolve(code)?;
    Ok((linker.text, code))
}

/// Collects the definitions of the support functions that some C calls.
struct Linker {
    profile: Profile,
    defined: HashSet<String>,
    text: String,
}

impl Linker {
    /// Defines the functions that `code` calls, and gives it with the C library's names put in.
    fn resolve(&mut self, code: &str) -> Result<String> {
        let mut resolved = String::with_capacity(code.len());
        let mut rest = code;
        while let Some(start) = rest.find("mk_") {
            let length = rest[start..].find(|c| !is_word(c)).unwrap_or(rest.len() - start);
            let before = &rest[..start];
            let name = &rest[start..start + length];
            resolved.push_str(before);
            let is_known = before.ends_with(is_word) || self.defined.contains(name);
            match if is_known { None } else { self.in_library(name) } {
                _ if before.ends_with(is_word) => resolved.push_str(name),
                Some(theirs) => resolved.push_str(&theirs),
                None => {
                    self.define(name)?;
                    resolved.push_str(name);
                }
            }
            rest = &rest[start + length..];
        }
        Ok(resolved + rest)
    }

    /// The C library's name for the function `name`, if it has one and the profile may use it.
    fn in_library(&self, name: &str) -> Option<String> {
        let (function, element) = split(name);
        let suffix = match element.filter(|_| self.profile != Profile::Coral)? {
            Element::F32 => "f",
            Element::F64 => "",
            _ => return None,
        };
        let is_theirs = LIBRARY.contains(&function) && self.template(name).is_none();
        is_theirs.then(|| format!("{function}{suffix}"))
    }

    fn define(&mut self, name: &str) -> Result<()> {
        if !self.defined.insert(name.to_owned()) {
            return Ok(());
        }
        let template = self.template(name).with_context(|| {
            let (function, element) = split(name);
            let element = element.map(|element| format!(" of {element}")).unwrap_or_default();
            format!("`{function}`{element} is not available in the profile `{}`", self.profile)
        })?;
        let text = self.resolve(&template)?;
        self.text += &format!("{}\n\n", text.trim_end());
        Ok(())
    }

    /// The definition of `name` in the first of the profile's files that has one.
    fn template(&self, name: &str) -> Option<String> {
        let files: &[&str] = match self.profile {
            Profile::Portable => &[HOSTED, COMMON, PRODUCT, INTEGER_PRODUCT],
            Profile::Host => {
                &[HOST, X86_INTEGERS, X86_QUADS, HOSTED, COMMON, PRODUCT, INTEGER_PRODUCT]
            }
            Profile::Coral => &[CORAL, CORAL_VECTORS, COMMON, PRODUCT, INTEGER_PRODUCT],
        };
        let find = |function: &str, serves: &dyn Fn(&str) -> bool| {
            files.iter().flat_map(|file| file.split("//: ").skip(1)).find_map(|template| {
                let (head, body) = template.split_once('\n')?;
                let mut head = head.split(' ');
                (head.next() == Some(function) && head.any(serves)).then_some(body)
            })
        };
        let (function, element) = split(name);
        let (stem, last) = function.rsplit_once('_').unwrap_or_default();
        if let Some(set) = VECTOR_SETS.iter().find(|set| set[0] == last) {
            let template = find(stem, &|types| types == "vectors" || types == last)?.to_owned();
            let pairs = VECTOR_KEYS.iter().zip(set);
            return Some(pairs.fold(template, |text, (from, to)| text.replace(from, to)));
        }
        let template = find(function, &|types| covers(types, element))?;
        Some(element.map_or(template.into(), |element| expand(template, element)))
    }
}

/// The function and the element type in a name such as `mk_add_f32`.
fn split(name: &str) -> (&str, Option<Element>) {
    let name = name.trim_start_matches("mk_");
    let typed =
        name.rsplit_once('_').and_then(|(function, last)| Some((function, Element::named(last)?)));
    typed.map_or((name, None), |(function, element)| (function, Some(element)))
}

/// Whether a template that is marked for `types` serves `element`.
fn covers(types: &str, element: Option<Element>) -> bool {
    let Some(element) = element else { return types == "-" };
    match types {
        "float" => element.is_float() && !element.is_half(),
        "integer" => element.is_integer(),
        "signed" => element.is_signed(),
        "unsigned" => element.is_integer() && !element.is_signed(),
        _ => types == element.name(),
    }
}

fn expand(template: &str, element: Element) -> String {
    let bits = 8 * element.bytes();
    let (least, most) = if element.is_float() { (0, 0) } else { element.range() };
    let bound = |value| format!("({})", initialiser(Number::Integer(value), element));
    let replacements = [
        ("$BITS", bits.to_string()),
        ("$MIN", bound(least)),
        ("$MAX", bound(most)),
        ("$T", c_type(element).into()),
        ("$S", element.name().into()),
        ("$U", format!("uint{bits}_t")),
        ("$W", format!("uint{}_t", bits.max(32))),
    ];
    replacements.iter().fold(template.into(), |text: String, (from, to)| text.replace(from, to))
}
