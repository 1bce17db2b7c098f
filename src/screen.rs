//! The terminal that bars are drawn on. It may be closed while a build goes on.

use std::io;

use ::console::Term;
use indicatif::{ProgressDrawTarget, TermLike};

const REDRAWS_PER_SECOND: u8 = 20;

/// Standard error, with failures ignored: indicatif panics on them.
#[derive(Debug)]
struct Screen(Term);

/// Where bars are drawn.
pub fn draw_target() -> ProgressDrawTarget {
    let screen = Screen(Term::buffered_stderr());
    ProgressDrawTarget::term_like_with_hz(Box::new(screen), REDRAWS_PER_SECOND)
}

impl TermLike for Screen {
    fn width(&self) -> u16 {
        self.0.size().1
    }

    fn height(&self) -> u16 {
        self.0.size().0
    }

    fn move_cursor_up(&self, lines: usize) -> io::Result<()> {
        self.0.move_cursor_up(lines).or(Ok(()))
    }

    fn move_cursor_down(&self, lines: usize) -> io::Result<()> {
        self.0.move_cursor_down(lines).or(Ok(()))
    }

    fn move_cursor_right(&self, columns: usize) -> io::Result<()> {
        self.0.move_cursor_right(columns).or(Ok(()))
    }

    fn move_cursor_left(&self, columns: usize) -> io::Result<()> {
        self.0.move_cursor_left(columns).or(Ok(()))
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.0.write_line(text).or(Ok(()))
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.0.write_str(text).or(Ok(()))
    }

    fn clear_line(&self) -> io::Result<()> {
        self.0.clear_line().or(Ok(()))
    }

    fn flush(&self) -> io::Result<()> {
        self.0.flush().or(Ok(()))
    }
}
