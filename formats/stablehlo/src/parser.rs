//! The structure of a module: functions, regions, and operations in the generic and the pretty form.

use crate::attribute::Attribute;
use crate::cursor::{Cursor, Parsed, shorten};
use crate::diagnostic::{Diagnostic, Diagnostics, Position};
use crate::limits::{MAX_OPERATIONS, MAX_TEXT};
use crate::module::{Function, Module, Operation, Region};
use crate::syntax::{applying, operand, ranges, resources, result_name};
use crate::types::Type;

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
        // The producer's name follows the version. A portable artifact's is `StableHLO_v1.2.3`.
        let is_portable = text[..text.len().min(32)].windows(11).any(|word| word == b"StableHLO_v");
        let tool = if is_portable { "stablehlo-translate --deserialize" } else { "stablehlo-opt" };
        return Err(
            refuse(&format!("this is MLIR bytecode; print it as text with `{tool}`")).into()
        );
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

struct Parser<'a> {
    cursor: Cursor<'a>,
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
    fn region(&mut self, arguments: Vec<(String, Type)>) -> Parsed<Region> {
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
    fn arguments(&mut self) -> Parsed<Vec<(String, Type)>> {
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
        let start = cursor.here();
        let generic = cursor.sees("\"");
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

    fn more_attributes(&mut self, operation: &mut Operation) -> Parsed<()> {
        if self.cursor.sees("{") {
            operation.attributes.0.extend(self.cursor.table()?.0);
        }
        Ok(())
    }

    /// Reads `: (A, B) -> R`, `: A, B -> R`, or `: A, R` with the results last.
    fn signature(&mut self, operation: &mut Operation) -> Parsed<()> {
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

/// The pretty forms of operations.
impl Parser<'_> {
    fn pretty(&mut self, operation: &mut Operation) -> Parsed<()> {
        match operation.name.as_str() {
            "stablehlo.reduce" => self.reduce(operation),
            "stablehlo.while" => self.while_loop(operation),
            "func.return" | "stablehlo.return" if !self.cursor.sees("%") => Ok(()),
            _ => self.usual(operation),
        }
    }

    /// Most forms are operands, `name = value` pairs and bare values in some order, then the types.
    fn usual(&mut self, operation: &mut Operation) -> Parsed<()> {
        loop {
            let cursor = &mut self.cursor;
            match cursor.peek() {
                Some(b':') => return self.signature(operation),
                Some(b',' | b'(' | b')') => cursor.offset += 1,
                Some(b'%') => operation.operands.push(operand(cursor)?),
                Some(b'{') => self.more_attributes(operation)?,
                Some(b'[') if operation.name == "stablehlo.slice" => ranges(cursor, operation)?,
                None | Some(b'}' | b'=') => return Err(cursor.expected("`:` and a type")),
                _ => {
                    let start = cursor.offset;
                    let name = cursor.word().filter(|_| cursor.eat("="));
                    if name.is_none() {
                        cursor.offset = start;
                    }
                    let literal = name.is_none() && cursor.sees("dense");
                    let value = cursor.attribute()?;
                    if literal {
                        return self.ends_with_literal(operation, value);
                    }
                    operation.attributes.set(name.unwrap_or_default(), value);
                }
            }
        }
    }

    /// A literal's type is also the operation's.
    fn ends_with_literal(&mut self, operation: &mut Operation, value: Attribute) -> Parsed<()> {
        if let Attribute::Dense(ty, _) | Attribute::Resource(ty, _) = &value
            && !operation.names.is_empty()
        {
            operation.results.push(ty.clone());
        }
        operation.attributes.set("value", value);
        self.cursor.eat(",");
        if self.cursor.eat_word("tolerance") {
            self.cursor.expect("=")?;
            operation.attributes.set("tolerance", self.cursor.attribute()?);
        }
        self.more_attributes(operation)
    }

    fn reduce(&mut self, operation: &mut Operation) -> Parsed<()> {
        let cursor = &mut self.cursor;
        let mut initial = Vec::new();
        while cursor.eat("(") {
            operation.operands.push(operand(cursor)?);
            cursor.expect("init")?;
            cursor.expect(":")?;
            initial.push(operand(cursor)?);
            cursor.expect(")")?;
            cursor.eat(",");
        }
        operation.operands.extend(initial);
        let applied = if cursor.eat_word("applies") { cursor.word() } else { None };
        cursor.expect("across")?;
        self.usual(operation)?;
        let body = match applied.zip(operation.results.first()) {
            Some((name, result)) => applying(name, Type::new(result.element, []), operation),
            None => {
                self.cursor.expect("reducer")?;
                let mut left = Vec::new();
                let mut right = Vec::new();
                while self.cursor.sees("(") {
                    let mut pair = self.arguments()?.into_iter();
                    left.extend(pair.next());
                    right.extend(pair);
                }
                self.region([left, right].concat())?
            }
        };
        operation.regions.push(body);
        Ok(())
    }

    fn while_loop(&mut self, operation: &mut Operation) -> Parsed<()> {
        self.cursor.expect("(")?;
        let pairs = self.cursor.list(")", |cursor| {
            let name = cursor.name("%")?.to_owned();
            cursor.expect("=")?;
            Ok((name, operand(cursor)?))
        })?;
        let names: Vec<_>;
        (names, operation.operands) = pairs.into_iter().unzip();
        if !names.is_empty() {
            self.signature(operation)?;
        }
        if self.cursor.eat_word("attributes") {
            self.more_attributes(operation)?;
        }
        let arguments: Vec<_> = names.into_iter().zip(operation.results.clone()).collect();
        for keyword in ["cond", "do"] {
            self.cursor.expect(keyword)?;
            operation.regions.push(self.region(arguments.clone())?);
        }
        Ok(())
    }
}
