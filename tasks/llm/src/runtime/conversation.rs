//! Generates tokens from a bmodel's nets, in the way of the contract in `contract.rs`.
//!
//! The KV cache lies in the inputs of the decoding blocks, where all stages of a block find it. All
//! other values pass through this process, since the nets share their working memory.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use half::{bf16, f16};
use mlkiln_tpu::bmodel::Port;
use mlkiln_tpu::runtime::{Emulator, StageRef};

use crate::config_folder::EMBEDDING_FILE;
use crate::options::Options;

/// The bytes of one value of a hidden state, a key or a mask.
const HALF: usize = 2;
/// What is added to the score of a token that may not be seen, as in Sophgo's programs.
const MASKED: f32 = -10_000.0;

/// The numbers of a block's inputs. A decoding block has its keys and values after the mask, and
/// one that reads a further chunk of a prompt has them in the mask's place.
const STATES: usize = 0;
const POSITIONS: usize = 1;
const MASK: usize = 2;
const DECODE_CACHE: [usize; 2] = [3, 4];
const PROMPT_CACHE: [usize; 2] = [2, 3];
/// The numbers of the outputs that hold a block's new keys and values.
const NEW_CACHE: [usize; 2] = [1, 2];

/// A model on the emulator, with the tokens that it has read so far.
pub struct Conversation<'a> {
    emulator: Emulator,
    options: &'a Options,
    /// The bytes of one token's hidden state.
    state_size: usize,
    /// The bytes of one token's keys, and as many of its values.
    key_size: usize,
    /// The number of cached tokens that each stage of a decoding block attends to.
    stage_lengths: Vec<usize>,
    /// [`MASKED`] in the model's 16-bit type.
    masked: [u8; HALF],
    /// The bytes of lm_head's result.
    head_size: usize,
    /// A copy of each layer's cached keys and values.
    cache: Vec<[Vec<u8>; 2]>,
    /// The number of tokens in the cache.
    length: usize,
}

fn first_stage(net: &str) -> StageRef<'_> {
    StageRef { net, stage: 0 }
}

/// 32-bit integers, then zeros up to `count` of them.
fn words(numbers: impl IntoIterator<Item = usize>, count: usize) -> Vec<u8> {
    let padded = numbers.into_iter().chain(std::iter::repeat(0)).take(count);
    padded.flat_map(|number| (number as u32).to_le_bytes()).collect()
}

fn size_of_port(port: &Port) -> usize {
    let element = if port.data_type.ends_with("16") { 2 } else { 4 };
    port.shape.iter().product::<u64>() as usize * element
}

impl<'a> Conversation<'a> {
    /// Starts with an empty cache. The loaded bmodel must have passed its contract.
    pub fn new(emulator: Emulator, options: &'a Options) -> Result<Self> {
        let nets = emulator.bmodel().nets();
        let find = |name: &str| nets.iter().find(|net| net.name == name);
        let decoders: Vec<_> = (0..).map_while(|i| find(&format!("block_cache_{i}"))).collect();
        let (first, head) =
            decoders.first().zip(find("lm_head")).context("the bmodel is no language model")?;
        let stage = &first.stages[0];
        let masked = match stage.inputs[MASK].data_type {
            "float16" => f16::from_f32(MASKED).to_le_bytes(),
            _ => bf16::from_f32(MASKED).to_le_bytes(),
        };
        let cached = first.stages.iter().map(|stage| stage.inputs[DECODE_CACHE[0]].shape[1]);
        let mut conversation = Self {
            options,
            state_size: size_of_port(&stage.inputs[STATES]),
            key_size: size_of_port(&stage.outputs[NEW_CACHE[0]]),
            stage_lengths: cached.map(|length| length as usize).collect(),
            masked,
            head_size: size_of_port(&head.stages[0].outputs[0]),
            cache: vec![Default::default(); decoders.len()],
            length: 0,
            emulator,
        };
        conversation.clear_cache()?;
        Ok(conversation)
    }

    /// A masked place still takes part in the arithmetic, so it must hold a number.
    fn clear_cache(&mut self) -> Result<()> {
        let zeros = vec![0; self.options.seq_length as usize * self.key_size];
        for layer in 0..self.cache.len() {
            for input in DECODE_CACHE {
                self.emulator.write(
                    first_stage(&format!("block_cache_{layer}")),
                    input,
                    0,
                    &zeros,
                )?;
            }
        }
        Ok(())
    }

    /// Reads the tokens of a prompt, and gives the first token of the answer.
    pub fn read_prompt(&mut self, prompt: &[u32]) -> Result<u32> {
        let mut states = Vec::new();
        for chunk in prompt.chunks(self.options.max_input_length as usize) {
            states = self.read_chunk(chunk)?;
        }
        self.pick(&states[states.len() - self.state_size..])
    }

    /// Gives the last layer's hidden states for `tokens`, which follow those in the cache.
    fn read_chunk(&mut self, tokens: &[u32]) -> Result<Vec<u8>> {
        let longest = self.options.max_input_length as usize;
        let count = tokens.len();
        let mut states = self.embed("embedding", tokens, longest)?;
        let positions = words(self.length..self.length + count, longest);
        for layer in 0..self.cache.len() {
            let name = format!("{}_{layer}", if self.length == 0 { "block" } else { "block_kv" });
            let block = first_stage(&name);
            states.resize(longest * self.state_size, 0);
            self.emulator.write(block, STATES, 0, &states)?;
            self.emulator.write(block, POSITIONS, 0, &positions)?;
            let mut lengths = if self.options.dynamic { vec![count; 2] } else { Vec::new() };
            if !self.options.dynamic {
                let rows = (0..longest).flat_map(|row| (0..longest).map(move |seen| seen <= row));
                self.emulator.write(block, MASK, 0, &self.mask(rows))?;
            } else if self.length > 0 {
                for (input, cached) in PROMPT_CACHE.into_iter().zip(&self.cache[layer]) {
                    self.emulator.write(block, input, 0, cached)?;
                    lengths.push(self.length);
                }
            }
            self.emulator.run(block, &lengths)?;
            states = self.collect(block, layer, count)?;
        }
        self.length += count;
        Ok(states)
    }

    /// Reads one more token, and gives the next. It runs the shortest stage that holds the cache.
    pub fn decode(&mut self, token: u32) -> Result<u32> {
        let stages = self.stage_lengths.iter().copied().enumerate();
        let fitting =
            stages.filter(|&(_, places)| places > self.length).min_by_key(|stage| stage.1);
        let (stage, places) = fitting.context("the conversation has reached `seq_length`")?;
        let mask = self.mask((0..=places).map(|place| place < self.length || place == places));
        let mut state = self.embed("embedding_cache", &[token], 1)?;
        for layer in 0..self.cache.len() {
            let block = StageRef { net: &format!("block_cache_{layer}"), stage };
            self.emulator.write(block, STATES, 0, &state)?;
            self.emulator.write(block, POSITIONS, 0, &words([self.length], 1))?;
            self.emulator.write(block, MASK, 0, &mask)?;
            self.emulator.run(block, &[])?;
            state = self.collect(block, layer, 1)?;
        }
        self.length += 1;
        self.pick(&state)
    }

    /// Appends the keys and values that `block` has made for `count` tokens to the layer's cache, and
    /// gives their hidden states.
    fn collect(&mut self, block: StageRef, layer: usize, count: usize) -> Result<Vec<u8>> {
        let decoder = format!("block_cache_{layer}");
        for (side, (output, input)) in NEW_CACHE.into_iter().zip(DECODE_CACHE).enumerate() {
            let new = self.emulator.read(block, output, count * self.key_size)?;
            self.emulator.write(first_stage(&decoder), input, self.length * self.key_size, &new)?;
            self.cache[layer][side].extend(new);
        }
        self.emulator.read(block, STATES, count * self.state_size)
    }

    /// The hidden states of `tokens`, from `net`, which takes `longest` of them, or from the file.
    fn embed(&mut self, net: &str, tokens: &[u32], longest: usize) -> Result<Vec<u8>> {
        if self.options.embedding_disk {
            let table = fs_err::File::open(self.emulator.output(EMBEDDING_FILE))?;
            let mut states = vec![0; tokens.len() * self.state_size];
            for (state, &token) in states.chunks_mut(self.state_size).zip(tokens) {
                let read = table.file().read_exact_at(state, u64::from(token) * state.len() as u64);
                read.with_context(|| format!("{EMBEDDING_FILE} has no token {token}"))?;
            }
            return Ok(states);
        }
        let ids = words(tokens.iter().map(|&token| token as usize), longest);
        self.apply(net, &ids, tokens.len() * self.state_size)
    }

    /// The likeliest token after a hidden state. The LoRA nets hold zeros, and are left out.
    fn pick(&mut self, state: &[u8]) -> Result<u32> {
        let mut result = self.apply("lm_head", state, self.head_size)?;
        if self.options.gives_logits() {
            result = self.apply("greedy_head", &result, size_of::<u32>())?;
        }
        Ok(u32::from_le_bytes(result[..].try_into()?))
    }

    /// Runs a net with one input, and gives the first `size` bytes of its output.
    fn apply(&mut self, net: &str, input: &[u8], size: usize) -> Result<Vec<u8>> {
        let net = first_stage(net);
        self.emulator.write(net, 0, 0, input)?;
        self.emulator.run(net, &[])?;
        self.emulator.read(net, 0, size)
    }

    /// An attention mask, from whether each place may be seen.
    fn mask(&self, visible: impl Iterator<Item = bool>) -> Vec<u8> {
        visible.flat_map(|is_visible| if is_visible { [0; HALF] } else { self.masked }).collect()
    }
}
