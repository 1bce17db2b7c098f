//! `mlkiln completions`, `man` and `schema`: descriptions of mlkiln for other programs.

use std::path::Path;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::console::{answer, answer_json};
use crate::grammar::GRAMMAR;

pub fn completions(mut command: Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "mlkiln", &mut script);
    answer(String::from_utf8(script)?.trim_end());
    Ok(())
}

/// Prints mlkiln(1), or writes it and a page per command into `folder`.
pub fn man(command: Command, folder: Option<&Path>) -> Result<()> {
    if let Some(folder) = folder {
        fs_err::create_dir_all(folder)?;
        return Ok(clap_mangen::generate_to(command, folder)?);
    }
    let mut page = Vec::new();
    Man::new(command).render(&mut page)?;
    answer(String::from_utf8(page)?.trim_end());
    Ok(())
}

pub fn schema() -> Result<()> {
    answer_json(&mlkiln_plan::json_schema(GRAMMAR))
}
