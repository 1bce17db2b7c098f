//! What the checks found about one piece, and the table of all.

use anyhow::Result;
use mlkiln_graph::Visit;
use mlkiln_plan::commands::Host;
use mlkiln_tpu::verify::{Agreement, Differs, Emulation, Inaccurate};
use serde::Serialize;

use super::arguments::Arguments;
use super::choice::Chosen;

/// One entry of the JSON answer. A check that was not made, or did not finish, leaves nulls.
#[derive(Serialize)]
pub struct Finding {
    target: String,
    piece: String,
    pub ok: bool,
    /// The lowest cosine among the piece's outputs.
    cosine: Option<f64>,
    min_cosine: f64,
    outputs: Vec<Agreement>,
    not_emulated: Option<String>,
    pub same_as_recompiled: Option<bool>,
    differences: Vec<String>,
    errors: Vec<String>,
    #[serde(skip)]
    inaccurate: bool,
}

impl Finding {
    pub fn of(
        host: &dyn Host,
        piece: &Chosen,
        visits: &[Visit],
        arguments: &Arguments,
    ) -> Result<Self> {
        let recompiled = piece.recompiled(visits);
        let emulated = piece.emulated(visits);
        let differs = error_of(recompiled).and_then(anyhow::Error::downcast_ref::<Differs>);
        let inaccurate = error_of(emulated).and_then(anyhow::Error::downcast_ref::<Inaccurate>);
        let facts = emulated.and_then(|visit| visit.record.as_ref()).map(|record| record.facts());
        let (outputs, not_emulated) = match (inaccurate, facts.transpose()?) {
            (Some(inaccurate), _) => (inaccurate.outputs.clone(), None),
            (None, Some(Emulation::Ran(outputs))) => (outputs, None),
            (None, Some(Emulation::Declined(reason))) => (Vec::new(), Some(reason)),
            (None, None) => (Vec::new(), arguments.no_emulator.then(|| "--no-emulator".into())),
        };
        let passed = |visit: Option<&Visit>| visit.is_some_and(|visit| visit.status.is_success());
        let errors = [recompiled, emulated].into_iter().filter_map(error_of);
        Ok(Self {
            target: piece.target.clone(),
            piece: piece.subject.name().to_owned(),
            ok: passed(recompiled) && (passed(emulated) || not_emulated.is_some()),
            cosine: outputs.iter().map(|output| output.cosine).reduce(f64::min),
            min_cosine: arguments.min_cosine.unwrap_or(piece.subject.min_cosine()),
            outputs,
            not_emulated,
            same_as_recompiled: (passed(recompiled) || differs.is_some())
                .then_some(differs.is_none()),
            differences: differs.map(|differs| differs.fields.clone()).unwrap_or_default(),
            errors: errors.map(|error| host.describe(error)).collect(),
            inaccurate: inaccurate.is_some(),
        })
    }

    /// Whether the piece is shown to be wrong, rather than that a check could not be made.
    pub fn is_faulty(&self) -> bool {
        self.inaccurate || self.same_as_recompiled == Some(false)
    }

    fn result(&self) -> String {
        match (self.ok, self.is_faulty(), &self.not_emulated) {
            (_, true, _) => "FAILED".into(),
            (false, ..) => "could not be checked".into(),
            (true, _, Some(reason)) => format!("ok, not emulated: {reason}"),
            (true, _, None) => "ok".into(),
        }
    }
}

fn error_of(visit: Option<&Visit>) -> Option<&anyhow::Error> {
    Some(&visit?.failure.as_ref()?.error)
}

pub fn print(host: &dyn Host, findings: &[Finding]) {
    let name = |finding: &Finding| format!("{}/{}", finding.target, finding.piece);
    let width = findings.iter().map(|finding| name(finding).chars().count()).max().unwrap_or(0);
    let row = |[piece, cosine, least, recompiled, result]: [&str; 5]| {
        host.answer(&format_args!(
            "{piece:width$}  {cosine:8}  {least:6}  {recompiled:10}  {result}"
        ));
    };
    row(["piece", "cosine", "needs", "recompiled", "result"]);
    for finding in findings {
        let figures = |cosine| [format!("{cosine:.5}"), finding.min_cosine.to_string()];
        let [cosine, least] = finding.cosine.map_or(["-".into(), "-".into()], figures);
        let recompiled = match finding.same_as_recompiled {
            Some(true) => "same",
            Some(false) => "differs",
            None => "-",
        };
        row([&name(finding), &cosine, &least, recompiled, &finding.result()]);
    }
}
