//! The flags of `mlkiln verify` for a language model.

use clap::Args;

#[derive(Args)]
pub struct Arguments {
    /// Check every piece of a whole target
    #[arg(long)]
    pub all: bool,
    /// Only compile each piece again and compare, which is quick and needs no Python
    #[arg(long, conflicts_with_all = ["min_cosine", "seed"])]
    pub no_emulator: bool,
    /// The lowest cosine that passes [default: 0.99; 0.98 for 8-bit and 0.9 for 4-bit weights]
    #[arg(long, value_name = "COSINE", value_parser = parse_cosine)]
    pub min_cosine: Option<f64>,
    /// The seed of the random inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Remove each piece that fails from the cache, with whatever may have caused the fault
    #[arg(long)]
    pub evict: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

fn parse_cosine(text: &str) -> Result<f64, &'static str> {
    let cosine = text.parse().ok().filter(|cosine| (0.0..=1.0).contains(cosine));
    cosine.ok_or("expected a number from 0 to 1")
}
