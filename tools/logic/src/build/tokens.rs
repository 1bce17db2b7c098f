//! A source file, reduced to what the program's behaviour depends on.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// One source file.
#[derive(Default)]
pub(super) struct Code {
    /// For Rust, the tokens without comments and tests. For any other file, its content.
    pub bytes: Vec<u8>,
    /// Each name that stands before a `::`. The crates that the file uses are among them.
    pub path_roots: BTreeSet<String>,
}

impl Code {
    pub(super) fn read(path: &Path) -> Result<Self> {
        if path.extension().is_none_or(|extension| extension != "rs") {
            return Ok(Self { bytes: fs::read(path)?, ..Self::default() });
        }
        let mut code = Self::default();
        code.add(fs::read_to_string(path)?.parse().map_err(|error| anyhow!("{error}"))?);
        Ok(code)
    }

    fn add(&mut self, stream: TokenStream) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        while let [token, after @ ..] = rest {
            rest = match attribute(rest) {
                // The lexer drops plain comments, and turns doc comments into attributes.
                Some((text, after)) if text.starts_with("doc=") => after,
                Some((text, after)) if text == "cfg(test)" && is_module(after) => skip_item(after),
                _ => {
                    self.add_token(token, after);
                    after
                }
            };
        }
    }

    fn add_token(&mut self, token: &TokenTree, after: &[TokenTree]) {
        let text = match token {
            TokenTree::Group(group) => {
                self.bytes.extend(format!("{:?}\0", group.delimiter()).bytes());
                self.add(group.stream());
                ")".to_owned()
            }
            TokenTree::Punct(mark) => format!("{mark}{:?}", mark.spacing()),
            TokenTree::Ident(name) => {
                if matches!(after, [a, b, ..] if is_mark(a, ':') && is_mark(b, ':')) {
                    self.path_roots.insert(name.to_string());
                }
                name.to_string()
            }
            TokenTree::Literal(literal) => literal.to_string(),
        };
        self.bytes.extend(text.bytes().chain([0]));
    }
}

/// If `tokens` start with `#[…]` or `#![…]`: the text in the brackets without spaces, and the rest.
fn attribute(tokens: &[TokenTree]) -> Option<(String, &[TokenTree])> {
    let rest = match tokens {
        [hash, bang, rest @ ..] if is_mark(hash, '#') && is_mark(bang, '!') => rest,
        [hash, rest @ ..] if is_mark(hash, '#') => rest,
        _ => return None,
    };
    match rest {
        [TokenTree::Group(group), rest @ ..] if group.delimiter() == Delimiter::Bracket => {
            Some((group.stream().to_string().replace(' ', ""), rest))
        }
        _ => None,
    }
}

/// Only whole test modules are left out: where another item ends cannot be told without a parser.
fn is_module(item: &[TokenTree]) -> bool {
    matches!(item, [TokenTree::Ident(word), ..] if word == "mod")
}

/// What follows `mod NAME;` or `mod NAME { … }`.
fn skip_item(module: &[TokenTree]) -> &[TokenTree] {
    module.get(3..).unwrap_or_default()
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == mark)
}
