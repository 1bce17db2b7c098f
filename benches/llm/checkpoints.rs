//! The checkpoints that are timed.

use std::fs;
use std::path::{Path, PathBuf};

use mlkiln_testkit::checkpoint::edit_tensor;
use mlkiln_testkit::{Project, dev_dir, upstream};

const WEIGHTS: &str = "model.safetensors";

/// A checkpoint and two fine-tunes of it.
pub struct Checkpoints {
    pub base: PathBuf,
    /// Every weight differs.
    pub tuned: PathBuf,
    /// One tensor differs.
    pub edited: PathBuf,
}

impl Checkpoints {
    pub fn from(base: PathBuf, project: &Project) -> Self {
        let tuned = copy(&base, project.outside("tuned"));
        let mut bytes = fs::read(tuned.join(WEIGHTS)).unwrap();
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        bytes[8 + header..].iter_mut().step_by(2).for_each(|low_byte| *low_byte ^= 1);
        fs::write(tuned.join(WEIGHTS), bytes).unwrap();

        let edited = copy(&base, project.outside("edited"));
        edit_tensor(edited.join(WEIGHTS), "model.layers.1.mlp.up_proj.weight");
        Self { base, tuned, edited }
    }
}

/// SmolLM2-135M-Instruct, downloaded on first need.
pub fn smollm2() -> PathBuf {
    let folder = dev_dir().join("smollm2");
    if !folder.join(WEIGHTS).exists() {
        let download = "import sys, huggingface_hub as hub; hub.snapshot_download(\
            'HuggingFaceTB/SmolLM2-135M-Instruct', local_dir=sys.argv[1], \
            allow_patterns=['*.safetensors', 'config.json', 'tokenizer*.json'])";
        upstream::succeed(upstream::command("python").args(["-c", download]).arg(&folder));
    }
    folder
}

fn copy(from: &Path, to: PathBuf) -> PathBuf {
    fs::create_dir(&to).unwrap();
    for file in
        fs::read_dir(from).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file())
    {
        fs::write(to.join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
    }
    to
}
