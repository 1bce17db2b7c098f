//! What mlkiln's pages share. Each is one file with no script, whose content security policy lets
//! it load nothing.

use std::fmt::{self, Display, Write};

const STYLE: &str = include_str!("html.css");

/// Text that cannot be markup.
pub struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

/// A page up to its heading, with `style` added to what all pages have.
pub fn opening(heading: &str, style: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>mlkiln: {heading}</title>\n<style>{STYLE}{style}</style>\n<h1>{heading}</h1>\n"
    )
}
