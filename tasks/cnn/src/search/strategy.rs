//! Which layers to raise next, given the trials so far. It runs nothing itself.
//!
//! Raising one layer at a time misleads: a tensor that int8 ruins is repaired only when both the
//! layer that makes it and those that read it are raised. So layers are ranked the other way round,
//! by the error that each causes when it alone is int8. The search raises the worst until the
//! limits are met, and then puts back each that turns out not to be needed.

use std::collections::BTreeSet;

/// Layers to raise, by their places in the model, and the format that they get.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Raised {
    pub format: &'static str,
    pub layers: BTreeSet<usize>,
}

/// What has been found out.
#[derive(Clone, Default)]
pub struct Findings {
    /// Each trial, and whether it met the limits.
    pub trials: Vec<(Raised, bool)>,
    /// The error that each layer causes when it alone is int8.
    pub harms: Option<Vec<f64>>,
}

/// What is to be done next.
#[derive(Debug, PartialEq)]
pub enum Step {
    Try(Raised),
    /// Measure the harms, starting from the trial at this place, which raised every layer.
    Rank(usize),
    /// The trial at this place meets the limits, and none of its layers could be put back.
    Found(usize),
    /// Not even raising every layer meets the limits.
    Hopeless,
}

impl Findings {
    /// The next step for a model of `count` layers that can be raised to `formats`.
    pub fn next(&self, count: usize, formats: &[&'static str]) -> Step {
        self.replay(count, formats).map_or_else(|step| step, Step::Found)
    }

    /// Goes through the search from its start, up to the first thing that is not known.
    fn replay(&self, count: usize, formats: &[&'static str]) -> Result<usize, Step> {
        if let Some(plain) = self.passing("", [])? {
            return Ok(plain);
        }
        let mut usable = None;
        for &format in formats {
            if usable.is_none() {
                usable = self.passing(format, 0..count)?.map(|trial| (format, trial));
            }
        }
        let (format, mut best) = usable.ok_or(Step::Hopeless)?;
        let harms = self.harms.as_ref().ok_or(Step::Rank(best))?;
        let mut ranked = Vec::from_iter(0..count);
        ranked.sort_by(|&a, &b| harms[b].total_cmp(&harms[a]));

        // The number of layers doubles until it is enough, and the last gap is then halved.
        let mut too_few = 0;
        let mut enough = count;
        while enough - too_few > 1 {
            let tried = (2 * too_few).clamp(1, too_few.midpoint(enough));
            match self.passing(format, ranked[..tried].iter().copied())? {
                Some(trial) => (enough, best) = (tried, trial),
                None => too_few = tried,
            }
        }
        for spare in ranked[..enough].iter().rev() {
            let others = self.trials[best].0.layers.iter().filter(|layer| *layer != spare);
            best = self.passing(format, others.copied())?.unwrap_or(best);
        }
        Ok(best)
    }

    /// The place of the trial with these layers if it has passed, or the step that makes it.
    fn passing(
        &self,
        format: &'static str,
        layers: impl IntoIterator<Item = usize>,
    ) -> Result<Option<usize>, Step> {
        let layers = BTreeSet::from_iter(layers);
        let raised = Raised { format: if layers.is_empty() { "" } else { format }, layers };
        match self.trials.iter().position(|(tried, _)| *tried == raised) {
            Some(place) => Ok(self.trials[place].1.then_some(place)),
            None => Err(Step::Try(raised)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a search among 40 layers raises, and after how many trials.
    fn search(harmful: &[usize], passes: impl Fn(&Raised) -> bool) -> (Option<Raised>, usize) {
        let mut findings = Findings::default();
        loop {
            match findings.next(40, &["F16", "BF16"]) {
                Step::Try(raised) => findings.trials.push((raised.clone(), passes(&raised))),
                Step::Rank(_) => {
                    let rank = |layer| harmful.iter().position(|&known| known == layer);
                    let harm = |layer| rank(layer).map_or(0.0, |rank| 1.0 / (1 + rank) as f64);
                    findings.harms = Some((0..40).map(harm).collect());
                }
                Step::Found(at) => {
                    return (Some(findings.trials[at].0.clone()), findings.trials.len());
                }
                Step::Hopeless => return (None, findings.trials.len()),
            }
        }
    }

    #[test]
    fn layers_that_help_only_together_are_found_and_no_other_is_kept() {
        let needed = BTreeSet::from([7, 8, 31]);
        let (found, trials) =
            search(&[20, 8, 3, 7, 31], |raised| raised.layers.is_superset(&needed));
        assert_eq!(found, Some(Raised { format: "F16", layers: needed }));
        assert!(trials <= 14, "{trials}");
    }

    #[test]
    fn the_second_format_is_used_if_the_first_cannot_meet_the_limits() {
        let (found, _) =
            search(&[5], |raised| raised.format == "BF16" && raised.layers.contains(&5));
        assert_eq!(found, Some(Raised { format: "BF16", layers: [5].into() }));
    }

    #[test]
    fn a_search_with_nothing_to_gain_ends_at_once() {
        assert_eq!(search(&[], |_| true), (Some(Raised::default()), 1));
        assert_eq!(search(&[], |_| false), (None, 3));
    }
}
