//! What is wrong with a Build.toml or a command line, and where.

use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::span::Span;

/// How many problems are shown at once.
const SHOWN: usize = 20;

/// A mistake in Build.toml or on the command line. It means exit status 2.
#[derive(Clone, Debug)]
pub struct Problem {
    message: String,
    span: Option<Span>,
    help: Option<String>,
}

impl Problem {
    /// A problem that has no place in a file. See also [`Settings::problem`](crate::Settings::problem).
    pub fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), span: None, help: None }
    }

    pub(crate) fn at(span: &Span, message: impl fmt::Display) -> Self {
        Self { span: Some(span.clone()), ..Self::new(message) }
    }

    /// Makes it point at `span`.
    pub(crate) fn moved_to(self, span: &Span) -> Self {
        Self { span: Some(span.clone()), ..self }
    }

    /// Adds the next step.
    pub fn help(self, help: impl fmt::Display) -> Self {
        Self { help: Some(help.to_string()), ..self }
    }

    /// The same problem in other words, and with no place in a file.
    pub fn reworded(&self, reword: impl Fn(&str) -> String) -> Self {
        Self { message: reword(&self.message), span: None, help: self.help.as_deref().map(reword) }
    }

    /// Helps with the nearest of `known`, or lists them if none is near.
    pub fn suggest<'a>(self, given: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.into_iter().collect();
        match nearest(given, known.iter().copied()) {
            Some(near) => self.help(format_args!("did you mean `{near}`?")),
            None if known.is_empty() => self,
            None if known.len() > 40 => {
                self.help(format_args!("choose from {}, ...", known[..40].join(", ")))
            }
            None => self.help(format_args!("choose from {}", known.join(", "))),
        }
    }

    /// The problem with its line, in colour. Each of `notes` gets a line before the next step.
    pub fn render(&self, notes: &[String]) -> String {
        let mut group = Group::with_title(Level::ERROR.primary_title(&self.message));
        if let Some(span) = &self.span {
            let snippet = Snippet::source(&span.document.text).path(&span.document.name);
            group = group.element(snippet.annotation(AnnotationKind::Primary.span(span.range())));
        }
        group = group.elements(notes.iter().map(|note| Level::NOTE.message(note)));
        if let Some(help) = &self.help {
            group = group.element(Level::HELP.message(help));
        }
        Renderer::styled().render(&[group])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(span) = &self.span {
            write!(f, "{}:{}: ", span.document.name, span.line())?;
        }
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "; {help}"))
    }
}

impl std::error::Error for Problem {}

/// Several problems, so that one run shows them all.
#[derive(Debug, Default)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    /// Notes a problem, unless it is known: variants meet their base's mistakes again.
    pub fn push(&mut self, problem: Problem) {
        let place =
            |problem: &Problem| problem.span.as_ref().map(|s| (s.document.name.clone(), s.range()));
        let same =
            |known: &Problem| known.message == problem.message && place(known) == place(&problem);
        if !self.is_full() && !self.0.iter().any(same) {
            self.0.push(problem);
        }
    }

    /// Whether there are as many as are shown, so that looking for more is of no use.
    pub(crate) fn is_full(&self) -> bool {
        self.0.len() >= SHOWN
    }

    /// Gives the value of `result`, or notes its problem.
    pub(crate) fn take<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.push(problem)).ok()
    }

    /// Fails if there are any.
    pub fn into_result(self) -> Result<(), Self> {
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Problems {}

/// The word among `known` that `given` is most likely a slip for.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.chars().take(200).collect::<String>().to_lowercase().replace('-', "_");
    let scored = known.into_iter().filter_map(|word| {
        let plain = word.to_lowercase().replace('-', "_");
        let distance = strsim::damerau_levenshtein(&given, &plain);
        let overlaps =
            given.len().min(plain.len()) >= 4 && (plain.contains(&given) || given.contains(&plain));
        (distance <= given.len().div_ceil(3) || overlaps).then_some((distance, word))
    });
    scored.min_by_key(|(distance, _)| *distance).map(|(_, word)| word)
}
