//! How types, literals and single operations are spelt in C.

use mlkiln_stablehlo::{Element, Number, Tensor};

use crate::options::Profile;
use crate::program::Scalar;

/// The C type that an element is computed in. 16-bit floats are computed as `float`.
pub fn c_type(element: Element) -> &'static str {
    match element {
        Element::I8 => "int8_t",
        Element::I16 => "int16_t",
        Element::I32 => "int32_t",
        Element::I64 => "int64_t",
        Element::Bool | Element::U8 => "uint8_t",
        Element::U16 => "uint16_t",
        Element::U32 => "uint32_t",
        Element::U64 => "uint64_t",
        Element::F16 | Element::BF16 | Element::F32 => "float",
        Element::F64 => "double",
    }
}

/// A literal that may be an operand of any operator.
pub fn literal(tensor: &Tensor, index: usize) -> String {
    let element = tensor.ty().element;
    let text = match tensor.get(index) {
        Number::Float(value) if value.is_nan() => {
            format!("mk_from_bits_{element}({:#x}u)", tensor.bits(index))
        }
        number => initialiser(number, element),
    };
    if text.starts_with('-') { format!("({text})") } else { text }
}

/// A constant expression for anything but a NaN.
pub fn initialiser(number: Number, element: Element) -> String {
    match number {
        Number::Integer(value)
            if element.bytes() >= 4 && element.is_signed() && value == element.range().0 =>
        {
            format!("-{} - 1", -value - 1)
        }
        Number::Integer(value) if element.bytes() >= 4 && !element.is_signed() => {
            format!("{value}u")
        }
        Number::Integer(value) => value.to_string(),
        Number::Float(f64::INFINITY) => "INFINITY".into(),
        Number::Float(f64::NEG_INFINITY) => "-INFINITY".into(),
        Number::Float(value) if element == Element::F64 => format!("{value:?}"),
        Number::Float(value) => format!("{:?}f", value as f32),
    }
}

impl Profile {
    /// The type in whose form `element` lies in this profile's buffers.
    pub fn held_as(self, element: Element) -> Element {
        if element.is_half() && self == Self::Coral { Element::F32 } else { element }
    }

    /// The type of the C array that holds `element`s. Other 16-bit floats are held as their bits.
    pub(crate) fn storage(self, element: Element) -> Element {
        match self.held_as(element) {
            Element::F16 | Element::BF16 => Element::U16,
            Element::Bool => Element::U8,
            other => other,
        }
    }

    pub(crate) fn load(self, element: Element, place: String) -> String {
        if self.held_as(element).is_half() {
            format!("mk_from_bits_{element}({place})")
        } else {
            place
        }
    }

    pub(crate) fn stored(self, element: Element, value: &str) -> String {
        if self.held_as(element).is_half() {
            format!("mk_bits_{element}({value})")
        } else {
            value.into()
        }
    }

    /// Rounds a `float` to a 16-bit type, as each operation on those must.
    fn rounded(self, element: Element, value: String) -> String {
        if self.held_as(element).is_half() {
            format!("mk_nearest_{element}({value})")
        } else {
            value
        }
    }

    /// Applies `scalar` to names or literals, the first of which has the type `from`.
    pub(crate) fn apply(
        self,
        scalar: Scalar,
        from: Element,
        to: Element,
        operands: &[String],
    ) -> String {
        let first = &operands[0];
        match scalar {
            Scalar::Select if self == Self::Host && to == Element::F32 => {
                format!("mk_select_f32({})", operands.join(", "))
            }
            Scalar::Select => format!("{first} ? {} : {}", operands[1], operands[2]),
            Scalar::Convert => self.convert(first, from, to),
            Scalar::Bitcast => {
                let bits = if from.is_float() {
                    format!("mk_bits_{from}({first})")
                } else {
                    first.clone()
                };
                match to.is_float() {
                    true => format!("mk_from_bits_{to}((uint{}_t){bits})", 8 * to.bytes()),
                    false => format!("({}){bits}", c_type(to)),
                }
            }
            Scalar::Call(name) => {
                let computed = if from.is_half() { Element::F32 } else { from };
                let value = match operator(name).filter(|_| from.is_float()) {
                    Some(operator) => format!("{first} {operator} {}", operands[1]),
                    None => format!("mk_{name}_{computed}({})", operands.join(", ")),
                };
                self.rounded(to, value)
            }
        }
    }

    pub(crate) fn convert(self, value: &str, from: Element, to: Element) -> String {
        let from = if from.is_half() { Element::F32 } else { from };
        let exact_as_float = from == Element::F32 || from.bytes() <= 2;
        let value = match self.held_as(to) {
            Element::Bool => format!("{value} != 0"),
            whole if whole.is_integer() && from.is_float() => {
                format!("mk_from_{from}_{whole}({value})")
            }
            half if half.is_half() && !exact_as_float => format!("mk_narrow((double){value})"),
            Element::F32 if from.is_integer() && from.bytes() == 8 => {
                format!("mk_to_float_{from}({value})")
            }
            _ if c_type(from) == c_type(to) => value.into(),
            _ => format!("({}){value}", c_type(to)),
        };
        self.rounded(to, value)
    }
}

/// C's own operators are right for floats. For integers they overflow, trap or draw warnings.
fn operator(name: &str) -> Option<&'static str> {
    #[rustfmt::skip]
    const OPERATORS: [(&str, &str); 10] = [
        ("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/"),
        ("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="),
    ];
    OPERATORS.into_iter().find(|(known, _)| *known == name).map(|(_, operator)| operator)
}
