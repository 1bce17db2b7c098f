//! A target's settings, with upstream's derivations made and its limits checked.

use anyhow::{Result, bail};
use mlkiln_plan::Settings;
use mlkiln_tpu::device::MemoryLimit;
use mlkiln_tpu::{Chip, Quantize};

use crate::piece_modes::PieceModes;
use crate::unread::Allowed;

/// Each chip's cores, and the lanes of one core.
const CHIPS: &[(Chip, u32, u64)] = &[
    (Chip::Bm1684x, 1, 64),
    (Chip::Bm1688, 2, 32),
    (Chip::Cv186x, 1, 32),
    (Chip::Bm1684x2, 4, 16),
    (Chip::Bm1690, 8, 64),
];

/// How a model is spread over several devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// `tp`: one bmodel, each of whose nets runs on every device.
    Tensor,
    /// `pp`: a bmodel per device.
    Pipeline,
}

/// Which converter writes the MLIR.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frontend {
    /// The Rust front end where it can, else upstream's converter.
    Auto,
    /// The Rust front end.
    Native,
    /// Upstream's converter.
    Upstream,
}

/// The keys of a target, under their own names. Those that upstream derives hold the derived value.
#[derive(Clone, Debug)]
pub struct Options {
    pub model: String,
    pub seq_length: u64,
    /// None for `auto`.
    pub quantize: Option<Quantize>,
    pub quantize_pieces: PieceModes,
    pub q_group_size: u64,
    pub symmetric: bool,
    pub chip: Chip,
    /// Never 0.
    pub num_core: u32,
    pub num_device: u32,
    pub distribute_strategy: Strategy,
    /// From 1 to `seq_length`.
    pub max_input_length: u64,
    pub dynamic: bool,
    pub use_history_kv: bool,
    pub chunk_length: u64,
    pub do_sample: bool,
    pub embedding_disk: bool,
    pub lora_max_rank: u64,
    pub max_pixels: Option<[u64; 2]>,
    pub audio_length: u64,
    pub mmproj: Option<String>,
    pub only_mlir: bool,
    pub gen_test_input: bool,
    pub link: bool,
    pub allow_unread: Allowed,
    pub frontend: Frontend,
    pub trust_remote_code: bool,
    pub max_device_memory: Option<MemoryLimit>,
}

impl Options {
    /// The options with upstream's defaults.
    #[cfg(test)]
    pub fn new(model: &str, seq_length: u64) -> Self {
        Self {
            model: model.to_owned(),
            seq_length,
            quantize: None,
            quantize_pieces: PieceModes::default(),
            q_group_size: 64,
            symmetric: false,
            chip: Chip::Bm1684x,
            num_core: 1,
            num_device: 1,
            distribute_strategy: Strategy::Tensor,
            max_input_length: seq_length,
            dynamic: false,
            use_history_kv: false,
            chunk_length: 0,
            do_sample: false,
            embedding_disk: false,
            lora_max_rank: 0,
            max_pixels: None,
            audio_length: 0,
            mmproj: None,
            only_mlir: false,
            gen_test_input: false,
            link: true,
            allow_unread: Allowed::default(),
            frontend: Frontend::Auto,
            trust_remote_code: false,
            max_device_memory: None,
        }
    }

    /// Reads a target's settings. An error is a [`Problem`](mlkiln_plan::Problem) at the key to change.
    pub fn read(settings: &Settings) -> Result<Self> {
        let number = |key| settings.integer(key).unwrap_or_default();
        let text = |key| settings.text(key).unwrap_or_default();
        if settings.has("chip") && settings.has("processor") && text("chip") != text("processor") {
            bail!(
                settings
                    .problem("processor", "`processor` is another name for `chip`")
                    .help("remove one")
            );
        }
        let patterns = settings.texts("allow_unread");
        let mut options = Self {
            model: text("model").to_owned(),
            seq_length: number("seq_length"),
            quantize: text("quantize").parse().ok(),
            quantize_pieces: PieceModes::read(settings)?,
            q_group_size: number("q_group_size"),
            symmetric: settings.flag("symmetric"),
            chip: settings.text("processor").unwrap_or(text("chip")).parse()?,
            num_core: number("num_core") as u32,
            num_device: number("num_device") as u32,
            distribute_strategy: if text("distribute_strategy") == "pp" {
                Strategy::Pipeline
            } else {
                Strategy::Tensor
            },
            max_input_length: number("max_input_length"),
            dynamic: settings.flag("dynamic"),
            use_history_kv: settings.flag("use_history_kv") || settings.flag("use_block_with_kv"),
            chunk_length: number("chunk_length"),
            do_sample: settings.flag("do_sample"),
            embedding_disk: settings.flag("embedding_disk"),
            lora_max_rank: number("lora_max_rank"),
            max_pixels: settings.pair("max_pixels"),
            audio_length: number("audio_length"),
            mmproj: settings.text("mmproj").map(str::to_owned),
            only_mlir: settings.flag("only_mlir"),
            gen_test_input: settings.flag("gen_test_input"),
            link: settings.flag("link"),
            allow_unread: Allowed::new(&patterns)
                .map_err(|error| settings.problem("allow_unread", error))?,
            frontend: match text("frontend") {
                "native" => Frontend::Native,
                "upstream" => Frontend::Upstream,
                _ => Frontend::Auto,
            },
            trust_remote_code: settings.flag("trust_remote_code"),
            max_device_memory: MemoryLimit::read(settings)?,
        };
        options.derive_lengths(settings)?;
        options.check_hardware(settings)?;
        Ok(options)
    }

    fn derive_lengths(&mut self, settings: &Settings) -> Result<()> {
        if self.use_history_kv {
            if self.max_input_length > 0 {
                let problem = settings.problem(
                    "max_input_length",
                    "`max_input_length` cannot be set with `use_history_kv`",
                );
                bail!(problem.help("a prompt is then read in chunks: set `chunk_length` instead"));
            }
            if self.chunk_length == 0 {
                self.chunk_length = self.seq_length / 4;
            }
            if self.chunk_length == 0 {
                let problem = settings
                    .problem("seq_length", "`seq_length` is too short to be read in chunks");
                bail!(problem.help("use at least 4, or set `chunk_length`"));
            }
            (self.dynamic, self.max_input_length) = (true, self.chunk_length);
        }
        if self.chunk_length > self.seq_length / 2 {
            let problem = settings
                .problem("chunk_length", "`chunk_length` must be at most half of `seq_length`");
            bail!(problem.help(format_args!("use {} or less", self.seq_length / 2)));
        }
        if !(1..self.seq_length).contains(&self.max_input_length) {
            self.max_input_length = self.seq_length;
        }
        Ok(())
    }

    fn check_hardware(&mut self, settings: &Settings) -> Result<()> {
        let (chip, cores, _) = self.chip_row();
        if self.num_core > cores {
            let problem = settings
                .problem("num_core", format_args!("{chip} does not have {} cores", self.num_core));
            bail!(problem.help(format_args!("it has {cores}; leave `num_core` out to use all")));
        }
        if self.num_core == 0 {
            self.num_core = cores;
        }
        if self.is_pipeline() && self.num_device < 3 {
            let problem = settings.problem("num_device", "a pipeline needs at least 3 devices");
            bail!(problem.help(
                "the embedding takes one and lm_head another; or use distribute_strategy = \"tp\""
            ));
        }
        if self.devices_per_net() > 1 && self.chunk_length > 0 {
            let message = "a net that runs on several devices cannot have the decode stages of `chunk_length` or `use_history_kv`";
            bail!(settings.problem("num_device", message).help("use distribute_strategy = \"pp\""));
        }
        if settings.integer("batch") > Some(1) {
            let message = "`batch` above 1 cannot be compiled: tpu_mlir's batched blocks fail its own shape \
                           inference, and its kernel that writes their history does not build";
            bail!(settings.problem("batch", message).help("remove `batch`"));
        }
        Ok(())
    }

    /// Fails if `quantize` asks for another mode than the one that the checkpoint is `built` in.
    pub fn check_mode(&self, settings: &Settings, built: &str) -> Result<()> {
        if let Some(asked) = self.quantize.filter(|asked| asked.to_string() != built) {
            let message = format_args!(
                "the checkpoint is already quantised, so it can be built as {built}, but not as {asked}"
            );
            let problem = settings.problem("quantize", message);
            bail!(problem.help(format_args!("remove `quantize` (-q), or make it \"{built}\"")));
        }
        Ok(())
    }

    fn chip_row(&self) -> (Chip, u32, u64) {
        CHIPS.iter().copied().find(|row| row.0 == self.chip).unwrap_or(CHIPS[0])
    }

    /// The lanes of one core, to which the rows of a quantised matrix are dealt out.
    pub fn lanes(&self) -> u64 {
        self.chip_row().2
    }

    /// The side of the small attention mask of a dynamic prefill.
    pub fn mask_size(&self) -> u64 {
        4 * self.chip_row().2
    }

    /// Whether each device gets a bmodel of its own.
    pub fn is_pipeline(&self) -> bool {
        self.distribute_strategy == Strategy::Pipeline && self.num_device > 1
    }

    /// How many devices one net is compiled for.
    pub fn devices_per_net(&self) -> u32 {
        if self.is_pipeline() { 1 } else { self.num_device }
    }

    /// Whether lm_head gives logits, for the two heads that pick a token, and not the token itself.
    pub fn gives_logits(&self) -> bool {
        self.do_sample || self.lora_max_rank > 0
    }

    /// The history lengths of the decode stages after the first, longest first.
    pub fn decode_stages(&self) -> Vec<u64> {
        let doubling = std::iter::successors(Some(self.chunk_length), |length| Some(length * 2));
        let mut stages: Vec<_> =
            doubling.take_while(|length| (1..self.seq_length).contains(length)).collect();
        stages.reverse();
        stages
    }
}
