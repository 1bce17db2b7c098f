//! The structure of a module: functions, regions, and operations in the generic form.

use crate::cursor::{Cursor, Parsed, shorten};
use crate::{
    Attribute, Diagnostic, Diagnostics, Function, MAX_OPERATIONS, MAX_TEXT, Module, Operation,
    Position, Region, Type, Use,
};

const CUSTOM_CALL: &str = "stablehlo.custom_call";

/// Reads a module. `supported` says which operations the caller knows; all others are faults.
///
/// Unsupported operations, types and shapes are all reported together. A syntax error ends the list.
pub fn parse(text: &[u8], supported: fn(&str) -> bool) -> Result<Module, Diagnostics> {
    let refuse = |message: &str| Diagnostic::new(Position { line: 1, column: 1 }, message);
    if text.len() as u64 > MAX_TEXT {
        return Err(refuse(&format!("the module is larger than {} GiB", MAX_TEXT >> 30)).into());
    }
    if text.starts_with(b"ML\xefR") {
        return Err(refuse("this is MLIR bytecode; print it as text with `stablehlo-opt`").into());
    }
    let text = str::from_utf8(text).map_err(|_| refuse("this is not StableHLO: it is not text"))?;
    let mut parser =
        Parser { cursor: Cursor::new(text), module: Module::default(), supported, operations: 0 };
    let ended = parser.file();
    let mut faults = parser.cursor.noted;
    faults.list.extend(ended.err());
    faults.list.sort_by_key(|fault| fault.position);
    if faults.list.is_empty() { Ok(parser.module) } else { Err(faults) }
}

pub(crate) struct Parser<'a> {
    pub(crate) cursor: Cursor<'a>,
    module: Module,
    supported: fn(&str) -> bool,
    operations: usize,
}

impl Parser<'_> {
    fn file(&mut self) -> Parsed<()> {
        while let Some(next) = self.cursor.peek() {
            if self.cursor.eat("{-#") {
                self.cursor.list("#-}", |cursor| resources(cursor, &mut self.module))?;
            } else if next == b'#' || next == b'!' {
                self.cursor.skip_line()?;
            } else {
                let outermost = self.operation()?;
                self.only_functions(outermost.as_slice());
            }
        }
        Ok(())
    }

    fn only_functions(&mut self, others: &[Operation]) {
        for Operation { name, position, .. } in others {
            let message = format_args!("`{name}` stands outside any function");
            self.cursor.noted.push(Diagnostic::new(*position, message));
        }
    }

    /// Reads `{ ... }`. Its label, if it has one, adds to `arguments`.
    pub(crate) fn region(&mut self, arguments: Vec<(String, Type)>) -> Parsed<Region> {
        self.cursor.expect("{")?;
        self.cursor.enter()?;
        let mut region = Region { arguments, operations: Vec::new() };
        if self.cursor.sees("^") {
            self.cursor.name("^")?;
            if self.cursor.sees("(") {
                region.arguments.extend(self.arguments()?);
            }
            self.cursor.expect(":")?;
        }
        while !self.cursor.eat("}") {
            region.operations.extend(self.operation()?);
        }
        self.cursor.leave();
        Ok(region)
    }

    /// Reads `(%a: TYPE, ...)`.
    pub(crate) fn arguments(&mut self) -> Parsed<Vec<(String, Type)>> {
        self.cursor.expect("(")?;
        self.cursor.list(")", |cursor| {
            let name = cursor.name("%")?.to_owned();
            cursor.expect(":")?;
            let ty = cursor.tensor_type()?;
            cursor.skip_annotations()?;
            Ok((name, ty))
        })
    }

    /// Reads an operation. Gives none for a module, a function, or what was noted as unsupported.
    fn operation(&mut self) -> Parsed<Option<Operation>> {
        let cursor = &mut self.cursor;
        let names = if cursor.sees("%") { cursor.list("=", result_name)? } else { Vec::new() };
        let (start, generic) = (cursor.here(), cursor.sees("\""));
        self.operations += 1;
        if self.operations > MAX_OPERATIONS {
            return Err(cursor.fault(start, format_args!("more than {MAX_OPERATIONS} operations")));
        }
        let position = cursor.position(start);
        let written = if generic { Some(cursor.string()?) } else { cursor.word() };
        let name = match written.ok_or_else(|| cursor.expected("an operation"))? {
            "module" => "builtin.module",
            "return" => "func.return",
            "call" => "func.call",
            name => name,
        };
        let mut operation = Operation { name: name.into(), names, position, ..Default::default() };
        let structural = ["builtin.module", "func.func", CUSTOM_CALL].contains(&name);
        match name {
            _ if generic => self.generic(&mut operation)?,
            "builtin.module" | "func.func" => self.definition(&mut operation)?,
            _ if structural || (self.supported)(name) => self.pretty(&mut operation)?,
            _ => self.unknown(&mut operation)?,
        }
        self.cursor.skip_location()?;
        match name {
            "builtin.module" => {
                operation.regions.iter().for_each(|body| self.only_functions(&body.operations));
                return Ok(None);
            }
            "func.func" => return self.add_function(operation, generic).map(|()| None),
            CUSTOM_CALL => {
                let target = operation.attributes.word(&["", "call_target_name"]);
                operation.name = format!("@{}", target.unwrap_or_default());
            }
            _ => {}
        }
        if (self.supported)(&operation.name) {
            return Ok(Some(operation));
        }
        let call = if name == CUSTOM_CALL { "stablehlo.custom_call " } else { "" };
        let message = format_args!("unsupported op `{call}{}`", shorten(&operation.name));
        self.cursor.noted.push(Diagnostic::new(position, message));
        Ok(None)
    }

    /// Passes an operation whose syntax is not known, noting its types if it has the usual one.
    fn unknown(&mut self, operation: &mut Operation) -> Parsed<()> {
        let start = self.cursor.offset;
        self.cursor.skip_line()?;
        let end = self.cursor.offset;
        let mut line = Parser {
            cursor: self.cursor.part(start..end),
            module: Module::default(),
            supported: self.supported,
            operations: 0,
        };
        if line.usual(operation).is_ok() {
            line.cursor.noted.list.into_iter().for_each(|fault| self.cursor.noted.push(fault));
        }
        Ok(())
    }

    fn generic(&mut self, operation: &mut Operation) -> Parsed<()> {
        self.cursor.expect("(")?;
        operation.operands = self.cursor.list(")", operand)?;
        if self.cursor.eat("<") {
            operation.attributes = self.cursor.table()?;
            self.cursor.expect(">")?;
        }
        if self.cursor.eat("(") {
            while !self.cursor.eat(")") {
                operation.regions.push(self.region(Vec::new())?);
                self.cursor.eat(",");
            }
        }
        self.more_attributes(operation)?;
        self.signature(operation)
    }

    pub(crate) fn more_attributes(&mut self, operation: &mut Operation) -> Parsed<()> {
        if self.cursor.sees("{") {
            operation.attributes.0.extend(self.cursor.table()?.0);
        }
        Ok(())
    }

    /// Reads `: (A, B) -> R`, `: A, B -> R`, or `: A, R` with the results last.
    pub(crate) fn signature(&mut self, operation: &mut Operation) -> Parsed<()> {
        self.cursor.expect(":")?;
        let mut types = self.cursor.types()?;
        while self.cursor.eat(",") {
            types.push(self.cursor.tensor_type()?);
        }
        if self.cursor.eat("->") {
            (operation.operand_types, operation.results) = (Some(types), self.cursor.types()?);
        } else if operation.name.ends_with(".return") {
            operation.operand_types = Some(types);
        } else {
            let named = operation.names.iter().map(|(_, count)| count).sum();
            operation.results = types.split_off(types.len().saturating_sub(named));
        }
        Ok(())
    }

    /// Reads the pretty form of a module or a function.
    fn definition(&mut self, operation: &mut Operation) -> Parsed<()> {
        for visibility in ["public", "private", "nested"] {
            if self.cursor.eat_word(visibility) {
                operation.attributes.set("sym_visibility", Attribute::Word(visibility.into()));
            }
        }
        if self.cursor.sees("@") {
            operation.attributes.set("sym_name", self.cursor.attribute()?);
        }
        let arguments = if self.cursor.sees("(") { self.arguments()? } else { Vec::new() };
        if self.cursor.eat("->") {
            operation.results = self.cursor.types()?;
        }
        if self.cursor.eat_word("attributes") {
            self.cursor.balanced()?;
        }
        operation.regions.push(self.region(arguments)?);
        Ok(())
    }

    fn add_function(&mut self, operation: Operation, generic: bool) -> Parsed<()> {
        let Operation { attributes, mut regions, results, position, .. } = operation;
        let parts = attributes.word(&["sym_name"]).zip(regions.pop());
        let (name, body) =
            parts.ok_or_else(|| Diagnostic::new(position, "a function needs a name and a body"))?;
        let public = attributes.word(&["sym_visibility"]).is_none_or(|word| word == "public");
        let results = (!generic).then_some(results);
        self.module.functions.push(Function { name: name.into(), public, results, body, position });
        Ok(())
    }
}

pub(crate) fn operand(cursor: &mut Cursor<'_>) -> Parsed<Use> {
    let name = cursor.name("%")?.to_owned();
    let index = if cursor.next_is(b'#') && cursor.eat("#") { small_number(cursor)? } else { 0 };
    Ok(Use { name, index })
}

fn result_name(cursor: &mut Cursor<'_>) -> Parsed<(String, usize)> {
    let name = cursor.name("%")?.to_owned();
    Ok((name, if cursor.eat(":") { small_number(cursor)? } else { 1 }))
}

fn small_number(cursor: &mut Cursor<'_>) -> Parsed<usize> {
    let digits = cursor.take_while(|byte| byte.is_ascii_digit());
    digits.parse::<u16>().map(usize::from).map_err(|_| cursor.expected("a number below 65536"))
}

/// Reads `NAME: { ... }` or `NAME: "0x..."` in the block at the end of a file.
fn resources(cursor: &mut Cursor<'_>, module: &mut Module) -> Parsed<()> {
    /// A blob starts with its alignment.
    const HEADER: usize = 4;
    let name = cursor.name("")?;
    cursor.expect(":")?;
    if cursor.eat("{") {
        cursor.enter()?;
        cursor.list("}", |cursor| resources(cursor, module))?;
        cursor.leave();
    } else if cursor.sees("\"0x") {
        let mut bytes = cursor.hex()?;
        bytes.drain(..HEADER.min(bytes.len()));
        module.resources.insert(name.into(), bytes);
    } else {
        cursor.attribute()?;
    }
    Ok(())
}
