//! What the programs that run a language model expect of its bmodel.
//!
//! They find every net by name, and learn lengths and features from shapes. The contract is derived
//! from the settings alone, not from the modules that were compiled, so it checks the front ends, the
//! compiler and the linker together.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use mlkiln_tpu::bmodel::{Net, Port};
use serde::Serialize;

use crate::options::Options;

/// The most candidates that `sample_head` gives.
pub const CANDIDATES: u64 = 50;

/// The sizes of a model that show in its nets.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The number of blocks.
    pub layers: u64,
    /// The width of the hidden state.
    pub hidden: u64,
    /// The number of tokens.
    pub vocab: u64,
    /// Key and value heads, and their width, if every block is plain attention and the model has no
    /// other nets. Without them, only a block's hidden states are checked, and other nets may be there.
    pub attention: Option<[u64; 2]>,
}

#[derive(Clone, Debug, Serialize)]
struct Shapes {
    inputs: Vec<Vec<u64>>,
    outputs: Vec<Vec<u64>>,
}

/// The nets that a bmodel must have, each with the shapes of its stages.
#[derive(Clone, Debug, Serialize)]
pub struct Contract {
    nets: BTreeMap<String, Vec<Shapes>>,
    devices: u32,
    /// Whether the contract lists every net, input and output.
    complete: bool,
}

impl Contract {
    /// The contract of a model of these sizes, built with these options.
    pub fn new(options: &Options, sizes: Sizes) -> Self {
        let Sizes { layers, hidden, vocab, attention } = sizes;
        let (prompt, context) = (options.max_input_length, options.seq_length);
        let mut nets = BTreeMap::<_, Vec<_>>::new();
        let mut add = |name: &str, inputs: &[&[u64]], outputs: &[&[u64]]| {
            let [inputs, outputs] =
                [inputs, outputs].map(|all| all.iter().map(|shape| shape.to_vec()).collect());
            nets.entry(name.to_owned()).or_default().push(Shapes { inputs, outputs });
        };

        for (name, tokens) in [("embedding", prompt), ("embedding_cache", 1)] {
            let (ids, states) = ([1, tokens], [1, tokens, hidden]);
            if !options.embedding_disk {
                add(name, &[&ids], &[&states]);
            }
            if options.lora_max_rank > 0 {
                add(&format!("{name}_lora"), &[&ids, &states], &[&states]);
            }
        }
        let (state, logits, token) = ([1, hidden], [1, vocab], [1, 1]);
        add("lm_head", &[&state], &[if options.gives_logits() { &logits } else { &token }]);
        if options.lora_max_rank > 0 {
            add("lm_head_lora", &[&state, &logits], &[&logits]);
        }
        if options.gives_logits() {
            add("greedy_head", &[&logits], &[&token]);
            let candidates = [1, CANDIDATES];
            add(
                "sample_head",
                &[&logits, &[1, context], &[1], &[1], &[1], &[1]],
                &[&candidates, &candidates],
            );
        }

        let mut phases =
            vec![("block", prompt, 0, !options.dynamic), ("block_cache", 1, context, true)];
        phases.extend(
            options.decode_stages().into_iter().map(|history| ("block_cache", 1, history, true)),
        );
        phases.extend(options.use_history_kv.then_some(("block_kv", prompt, context, false)));
        for (stem, tokens, history, masked) in phases {
            let (states, positions, mask) =
                ([1, tokens, hidden], [1, tokens], [1, 1, tokens, history + tokens]);
            let [heads, width] = attention.unwrap_or_default();
            let (old, new) = ([1, history, heads, width], [1, tokens, heads, width]);
            let (mut inputs, mut outputs): (Vec<&[u64]>, Vec<&[u64]>) =
                (vec![&states], vec![&states]);
            if attention.is_some() {
                inputs.push(&positions);
                inputs.extend(masked.then_some(&mask[..]));
                inputs.extend(if history > 0 { vec![&old[..]; 2] } else { Vec::new() });
                outputs.extend([&new[..]; 2]);
            }
            (0..layers).for_each(|layer| add(&format!("{stem}_{layer}"), &inputs, &outputs));
        }
        Self { nets, devices: options.devices_per_net(), complete: attention.is_some() }
    }

    /// Adds a net of one stage, with inputs and outputs of these shapes.
    pub fn require(&mut self, net: &str, inputs: Vec<Vec<u64>>, outputs: Vec<Vec<u64>>) {
        self.nets.insert(net.to_owned(), vec![Shapes { inputs, outputs }]);
    }

    /// Says that the blocks take so many numbers for each token's position.
    pub fn set_position_axes(&mut self, axes: u64) {
        let blocks = self.nets.iter_mut().filter(|(name, _)| name.starts_with("block_"));
        let stages = blocks.flat_map(|(_, stages)| stages);
        stages
            .filter_map(|stage| stage.inputs.get_mut(1))
            .for_each(|positions| positions[0] = axes);
    }

    /// Drops a net that this family is known not to have, or to shape otherwise.
    pub fn waive(&mut self, net: &str) {
        self.nets.remove(net);
    }

    /// The share of one bmodel of a pipeline.
    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        let mut share = self.clone();
        share.nets.retain(|name, _| keep(name));
        share
    }

    /// Checks the nets of a bmodel.
    pub fn check(&self, nets: &[Net]) -> Result<()> {
        self.compare(nets)
            .context("the bmodel is not what the runtime programs expect, so it is not delivered")
    }

    fn compare(&self, nets: &[Net]) -> Result<()> {
        let mut found = BTreeMap::<&str, Vec<&Net>>::new();
        for net in nets {
            found
                .entry(net.part_of.as_ref().map_or(&net.name, |(whole, _)| whole))
                .or_default()
                .push(net);
        }
        for (name, stages) in &self.nets {
            match found.remove(name.as_str()).as_deref() {
                None => bail!("it has no net {name}"),
                Some([net]) if net.part_of.is_none() => self.compare_stages(net, stages)?,
                // The compiler chooses how a split net's tensors are shared out.
                Some(parts) => {
                    let devices: BTreeSet<_> =
                        parts.iter().filter_map(|part| Some(part.part_of.as_ref()?.1)).collect();
                    let (count, expected) = (devices.len(), self.devices);
                    ensure!(
                        count == expected as usize,
                        "its net {name} runs on {count} devices, not {expected}"
                    );
                }
            }
        }
        match found.keys().next() {
            Some(name) if self.complete => bail!("it has a net {name} that it should not have"),
            _ => Ok(()),
        }
    }

    fn compare_stages(&self, net: &Net, expected: &[Shapes]) -> Result<()> {
        let (name, count) = (&net.name, net.stages.len());
        ensure!(
            count == expected.len(),
            "its net {name} has {count} stages, not {}",
            expected.len()
        );
        for (stage, shapes) in net.stages.iter().zip(expected) {
            for (side, ports, shapes) in [
                ("inputs", &stage.inputs, &shapes.inputs),
                ("outputs", &stage.outputs, &shapes.outputs),
            ] {
                let found: Vec<_> = ports.iter().map(|Port { shape, .. }| shape.clone()).collect();
                let fits = if self.complete { found == *shapes } else { found.starts_with(shapes) };
                ensure!(
                    fits,
                    "the {side} of its net {name} have the shapes {found:?}, not {shapes:?}"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mlkiln_tpu::bmodel::Stage;

    use super::*;

    fn contract(attention: Option<[u64; 2]>) -> Contract {
        Contract::new(&Options::new("m", 8), Sizes { layers: 1, hidden: 4, vocab: 9, attention })
    }

    fn net(name: &str, inputs: &[&[u64]], outputs: &[&[u64]]) -> Net {
        let port = |shape: &&[u64]| Port {
            name: String::new(),
            data_type: "bfloat16",
            shape: shape.to_vec(),
        };
        let [inputs, outputs] = [inputs, outputs].map(|shapes| shapes.iter().map(port).collect());
        let stages = vec![Stage { inputs, outputs, dynamic: false, weight_bytes: 0 }];
        Net { name: name.to_owned(), addr_mode: 0, part_of: None, stages }
    }

    fn good() -> Vec<Net> {
        let (all, one) = ([1, 8, 1, 2], [1, 1, 1, 2]);
        vec![
            net("embedding", &[&[1, 8]], &[&[1, 8, 4]]),
            net("embedding_cache", &[&[1, 1]], &[&[1, 1, 4]]),
            net("lm_head", &[&[1, 4]], &[&[1, 1]]),
            net("block_0", &[&[1, 8, 4], &[1, 8], &[1, 1, 8, 8]], &[&[1, 8, 4], &all, &all]),
            net(
                "block_cache_0",
                &[&[1, 1, 4], &[1, 1], &[1, 1, 1, 9], &all, &all],
                &[&[1, 1, 4], &one, &one],
            ),
        ]
    }

    #[test]
    fn each_departure_is_named() {
        type Damage = fn(&mut Vec<Net>);
        let cases: [(Damage, &str); 6] = [
            (|nets| drop(nets.remove(3)), "no net block_0"),
            (|nets| nets.push(net("block_1", &[], &[])), "a net block_1"),
            (|nets| nets.push(nets[0].clone()), "net embedding runs on"),
            (|nets| nets[4].stages.clear(), "0 stages, not 1"),
            (|nets| nets[2].stages[0].outputs[0].shape = vec![1, 9], "outputs of its net lm_head"),
            (|nets| drop(nets[4].stages[0].inputs.pop()), "inputs of its net block_cache_0"),
        ];
        contract(Some([1, 2])).check(&good()).unwrap();
        for (damage, expected) in cases {
            let mut nets = good();
            damage(&mut nets);
            let error = format!("{:#}", contract(Some([1, 2])).check(&nets).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn another_family_may_have_more_but_not_less() {
        let mut nets = good();
        nets.push(net("vit", &[], &[]));
        nets[3].stages[0].inputs[1].shape = vec![3, 8];
        contract(None).check(&nets).unwrap();
        nets.remove(4);
        assert!(contract(None).check(&nets).is_err());
    }
}
