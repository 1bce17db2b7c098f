//! How one piece is compiled: `model_deploy.py`'s flags as data, and the three `tpuc-opt` calls
//! that they stand for.

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::json;

use crate::chip::{AddrMode, Chip, Quantize};
use crate::paths::file;

/// The options of one compile. Fields are named after `model_deploy.py`'s flags.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Deploy {
    /// The processor.
    pub chip: Chip,
    /// The number formats.
    pub quantize: Quantize,
    /// How many inputs share a scale; 0 for a whole row.
    pub q_group_size: i64,
    /// Quantise around zero.
    pub q_symmetric: bool,
    /// How many of the chip's cores to use.
    pub num_core: u32,
    /// How many devices the piece is split over.
    pub num_device: u32,
    /// Where inputs and outputs live.
    pub addr_mode: AddrMode,
    /// Keep sensitive operations in float32.
    pub high_precision: bool,
    /// Take inputs in the mode's own format instead of float32.
    pub quant_input: bool,
    /// Give outputs in the mode's own format instead of float32.
    pub quant_output: bool,
    /// Give outputs in bf16, whatever the mode.
    pub quant_output_bf16: bool,
    /// Accept any input length up to the compiled one.
    pub dynamic: bool,
    /// Skip the search for operations that can share local memory.
    pub disable_layer_group: bool,
    /// Pairs of an input and an output that share an address, by position.
    pub same_addr: Vec<(u32, u32)>,
    /// Also give the addresses of inputs and outputs, as the output [`IO_CONFIG`](crate::IO_CONFIG).
    pub save_io_alone_config: bool,
}

impl Deploy {
    /// The options that `llm_convert.py` gives every piece.
    pub fn new(chip: Chip, quantize: Quantize) -> Self {
        Self {
            chip,
            quantize,
            q_group_size: 64,
            q_symmetric: false,
            num_core: 1,
            num_device: 1,
            addr_mode: AddrMode::Basic,
            high_precision: true,
            quant_input: false,
            quant_output: false,
            quant_output_bf16: false,
            dynamic: false,
            disable_layer_group: false,
            same_addr: Vec::new(),
            save_io_alone_config: false,
        }
    }

    /// Reads the words that follow `model_deploy.py` on a command line.
    ///
    /// File names are dropped: the caller turns `--use_io_alone_config` into
    /// [`Piece::io_config`](crate::Piece::io_config). A flag that would change the bmodel in a way
    /// that this type cannot hold is an error, never ignored.
    pub fn from_flags(words: &[impl AsRef<str>]) -> Result<Self> {
        let mut deploy = Self {
            addr_mode: AddrMode::Auto,
            high_precision: false,
            ..Self::new(Chip::Bm1684x, Quantize::F32)
        };
        let mut words = words.iter().map(AsRef::as_ref);
        while let Some(word) = words.next() {
            let (flag, attached) = word.split_once('=').map_or((word, None), |(f, v)| (f, Some(v)));
            let mut value = || attached.or_else(|| words.next()).context("it needs a value");
            let mut read = || -> Result<()> {
                match flag {
                    "--chip" | "--processor" => deploy.chip = value()?.parse()?,
                    "--quantize" => deploy.quantize = value()?.parse()?,
                    "--q_group_size" => deploy.q_group_size = value()?.parse()?,
                    "--num_core" => deploy.num_core = value()?.parse()?,
                    "--num_device" => deploy.num_device = value()?.parse()?,
                    "--addr_mode" => deploy.addr_mode = value()?.parse()?,
                    "--same_addr" => deploy.same_addr = address_pairs(value()?)?,
                    "--q_symmetric" => deploy.q_symmetric = true,
                    "--high_precision" => deploy.high_precision = true,
                    "--quant_input" => deploy.quant_input = true,
                    "--quant_output" => deploy.quant_output = true,
                    "--quant_output_bf16" => deploy.quant_output_bf16 = true,
                    "--dynamic" => deploy.dynamic = true,
                    "--disable_layer_group" => deploy.disable_layer_group = true,
                    "--save_io_alone_config" => deploy.save_io_alone_config = !value()?.is_empty(),
                    "--mlir" | "--model" | "--use_io_alone_config" => _ = value()?,
                    "--disable_gdma_check" | "--skip_validation" | "--debug" => {}
                    _ => bail!("mlkiln does not know it"),
                }
                Ok(())
            };
            read().with_context(|| format!("cannot use model_deploy.py's flag `{flag}`"))?;
        }
        Ok(deploy)
    }

    /// The same compile without the settings that its mode ignores, so that they stay out of keys.
    pub(crate) fn without_ignored_settings(mut self) -> Self {
        if !self.quantize.has_groups() {
            self.q_group_size = 0;
            self.q_symmetric = false;
        }
        self
    }

    /// The arguments that lower `top` to the `tpu` dialect, quantising the weights.
    pub(crate) fn lower(&self) -> Vec<String> {
        let Self { chip, num_device, num_core, addr_mode, high_precision, .. } = self;
        let Self { q_group_size, q_symmetric, .. } = self;
        let mode = self.quantize.name().to_uppercase();
        vec![
            file::TOP.into(),
            format!(
                "--processor-assign=chip={chip} mode={mode} num_device={num_device} \
                 num_core={num_core} addr_mode={addr_mode} high_precision={high_precision}"
            ),
            "--processor-top-optimize".into(),
            format!(
                "--convert-top-to-tpu=weightFileName={} asymmetric=false doWinograd=false \
                 q_group_size={q_group_size} q_symmetric={q_symmetric} matmul_perchannel=false \
                 gelu_mode=normal",
                file::LOWERED_WEIGHTS
            ),
            "--canonicalize".into(),
            "--weight-fold".into(),
            "-o".into(),
            file::LOWERED.into(),
        ]
    }

    /// The arguments that optimise the lowered module and assign its addresses.
    pub(crate) fn assign(&self, use_io_config: bool) -> Vec<String> {
        let Self { quant_input, quant_output, quant_output_bf16, dynamic, .. } = self;
        let mut args = vec![
            file::LOWERED.into(),
            "--mlir-disable-threading".into(),
            format!(
                "--strip-io-quant=quant_input={quant_input} quant_output={quant_output} \
                 quant_output_bf16={quant_output_bf16}"
            ),
            "--processor-tpu-optimize".into(),
            "--dev-parallel".into(),
            "--weight-reorder".into(),
            format!("--subnet-divide=dynamic={dynamic}"),
            "--op-reorder".into(),
            "--topo-sort".into(),
        ];
        if !self.disable_layer_group {
            args.push(format!(
                "--layer-group=opt=2 group_by_cores=auto compress_mode=none debugger=0 \
                 disable_group_overlap=false lgcache=true config_filename={} enable_lghash=false",
                file::LAYER_GROUP_CONFIG
            ));
        }
        let passes = ["--affine-opt", "--core-parallel", "--after-layergroup-weight-reorder"];
        args.extend(passes.map(String::from));
        // model_deploy.py passes only one of these three, in this order of precedence.
        args.push(if use_io_config {
            format!("--address-assign=use_io_alone_config={}", file::IO_CONFIG)
        } else if self.save_io_alone_config {
            format!("--address-assign=save_io_alone_config={}", file::IO_CONFIG)
        } else if !self.same_addr.is_empty() {
            let pairs: Vec<_> = self.same_addr.iter().map(|(i, o)| format!("{i}:{o}")).collect();
            format!("--address-assign=same_addr={}", pairs.join(","))
        } else {
            "--address-assign".into()
        });
        args.extend(["-o".into(), file::ADDRESSED.into()]);
        args
    }

    /// The arguments that generate the bmodel.
    pub(crate) fn generate(&self) -> Vec<String> {
        vec![
            file::ADDRESSED.into(),
            format!(
                "--codegen=model_file={} embed_debug_info=false model_version=latest \
                 bmodel_only=false gdma_check=false rvti=false",
                file::BMODEL
            ),
            "-o".into(),
            "/dev/null".into(),
        ]
    }
}

/// The search limits that `model_deploy.py` hands to the layer-group pass.
pub(crate) fn layer_group_config() -> String {
    let mut searches = [
        json!({"sc_method": "sc_method_quick_search", "MAX_TRY_NUM": 20}),
        json!({"sc_method": "sc_method_search_better_v1"}),
        json!({"sc_method": "sc_method_search_better_v2"}),
    ];
    for axis in ["N", "C", "D", "H", "W"] {
        let threshold = format!("{axis}SECS_SEARCH_RECORD_THRESHOLD");
        searches[1][&threshold] = 3.into();
        searches[2][&threshold] = 2.into();
        searches[2][format!("MAX_{axis}SECS")] = 32.into();
    }
    json!({"shape_secs_search_strategy": 0, "structure_detect_opt": true, "sc_method_configs": searches})
        .to_string()
}

fn address_pairs(text: &str) -> Result<Vec<(u32, u32)>> {
    ensure!(!text.is_empty(), "it needs a value");
    let pair = |pair: &str| {
        let (input, output) = pair.split_once(':').context("expected INPUT:OUTPUT")?;
        Ok((input.parse()?, output.parse()?))
    };
    text.split(',').map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Deploy> {
        Deploy::from_flags(&line.split(' ').collect::<Vec<_>>())
    }

    #[test]
    fn a_command_line_of_upstream_is_read() {
        let deploy = parse(
            "--mlir b.mlir --chip bm1688 --model b.bmodel --addr_mode io_alone --num_core 2 \
             --quantize W4BF16 --q_group_size=128 --quant_input --high_precision --same_addr 3:1,4:2",
        );
        let expected = Deploy {
            addr_mode: AddrMode::IoAlone,
            num_core: 2,
            q_group_size: 128,
            quant_input: true,
            same_addr: vec![(3, 1), (4, 2)],
            ..Deploy::new(Chip::Bm1688, Quantize::W4Bf16)
        };
        assert_eq!(deploy.unwrap(), expected);
    }

    #[test]
    fn an_unknown_flag_is_refused_by_name() {
        let error = parse("--chip bm1688 --merge_weight").unwrap_err();
        assert!(error.to_string().contains("--merge_weight"), "{error}");
    }

    #[test]
    fn group_settings_count_only_in_modes_that_have_groups() {
        let tuned = |mode| Deploy {
            q_group_size: 32,
            q_symmetric: true,
            ..Deploy::new(Chip::Bm1688, mode)
        };
        let plain = |mode| Deploy::new(Chip::Bm1688, mode).without_ignored_settings();
        assert_eq!(tuned(Quantize::Bf16).without_ignored_settings(), plain(Quantize::Bf16));
        assert_ne!(tuned(Quantize::W8Bf16).without_ignored_settings(), plain(Quantize::W8Bf16));
    }
}
