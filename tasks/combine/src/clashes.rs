//! Refuses bmodels that cannot be one.
//!
//! Nets of one name become stages of one net, among which the runtime picks by the input's shape.
//! That is right for one model in several batch sizes. For two models it would run the wrong one.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use crate::import::{Contents, Stage};

/// `inputs` are the files, as Build.toml names them, with what they hold.
pub fn ensure_none(inputs: &[(&str, Contents)]) -> Result<()> {
    let mut seen: HashMap<&str, Vec<(&str, &Stage)>> = HashMap::new();
    for (written, Contents { chip, stages }) in inputs {
        let (first, Contents { chip: first_chip, .. }) = &inputs[0];
        ensure!(
            chip == first_chip,
            "`{first}` is for the chip {}, and `{written}` for {}; build all for one `chip`",
            first_chip.to_lowercase(),
            chip.to_lowercase()
        );
        for stage in stages {
            let mut namesakes = seen.get(&*stage.net).into_iter().flatten();
            let clashes = |other: &Stage| other.ports != stage.ports || other.batch == stage.batch;
            if let Some((other, _)) = namesakes.find(|(_, other)| clashes(other)) {
                bail!(
                    "`{other}` and `{written}` both have a net named `{}`; give each its own \
                     `model_name`, since nets may share a name only if they differ in batch size alone",
                    stage.net
                );
            }
        }
        for stage in stages {
            seen.entry(&stage.net).or_default().push((written, stage));
        }
    }
    Ok(())
}
