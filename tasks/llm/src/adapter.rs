//! A model with its PEFT adapter, as an ordinary checkpoint.
//!
//! Nothing is merged here. Each tensor that the adapter changes gets a recipe, which is followed when a
//! piece is packed, so the other pieces keep their keys. The model is the one that PEFT runs before it
//! merges: a change to a tied embedding reaches lm_head only where it does so there.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::{Source, TreePath};
use mlkiln_checkpoint::adapter::{self, HOW_TO_MERGE, Role, Settings};
use mlkiln_checkpoint::json::CONFIG;
use mlkiln_checkpoint::names::unwrapped;
use mlkiln_checkpoint::runtime_files::{self, TOKENIZER_CONFIG};
use mlkiln_exec::warn;
use serde_json::Value;

use crate::checkpoint::directory::Directory;
use crate::checkpoint::index::Index;
use crate::checkpoint::tensor::{Merge, Recipe};
use crate::checkpoint::{Checkpoint, Dtype, Tensor, stored};
use crate::native::{self, Family};
use crate::stated;
use crate::unread::is_copy;

/// The tensors that an adapter has for one module.
type Module = BTreeMap<Role, Tensor>;

/// An opened adapter.
pub struct Adapter {
    directory: Directory,
    settings: Settings,
    /// By the name that each has in the nets.
    modules: BTreeMap<String, Module>,
    /// What the settings call those modules that they do not call so. transformers has renamed a
    /// vision model's, and patterns in the settings are for the names that the adapter was trained with.
    spellings: BTreeMap<String, String>,
    config_files: BTreeMap<TreePath, Source>,
    missing_for_runtime: Vec<String>,
}

impl Adapter {
    /// Reads the settings of an adapter for a model of `family`, and hashes the tensors.
    pub fn open(directory: &Directory, family: &Family) -> Result<Self> {
        let name = &directory.name;
        ensure!(
            directory.paths.contains(adapter::CONFIG),
            "{name} has no {}, so it is not a PEFT adapter",
            adapter::CONFIG
        );
        let ((text, index), slices) = directory.index("adapter", |reading| {
            let bytes = reading.start(adapter::CONFIG, Settings::MAX_BYTES + 1)?;
            ensure!(
                bytes.len() as u64 <= Settings::MAX_BYTES,
                "{}: it is larger than {} MB",
                directory.unusable(adapter::CONFIG),
                Settings::MAX_BYTES >> 20
            );
            let weights = directory.paths.get(adapter::WEIGHTS).into_iter().cloned().collect();
            Ok((String::from_utf8_lossy(&bytes).into_owned(), Index::read(reading, &weights)?))
        })?;
        let checked = Settings::read(text.as_bytes())
            .and_then(|(settings, keys)| stated::adapter::check(&keys).map(|()| settings));
        let settings = checked.with_context(|| directory.unusable(adapter::CONFIG))?;
        ensure!(
            directory.paths.contains(adapter::WEIGHTS),
            "{name} has no {}; if it has an adapter_model.bin, save the adapter again with PEFT's \
             safe_serialization=True",
            adapter::WEIGHTS
        );
        let mut modules = BTreeMap::<String, Module>::new();
        let mut spellings = BTreeMap::new();
        for (stored, tensor) in index.tensors(directory, &slices)? {
            let file = tensor.file.clone();
            let known = adapter::role_of(&stored).filter(|(module, _)| !module.contains(".lora_"));
            let known = known.and_then(|(module, role)| {
                Some((native::standard_name(&module, family)?, module, role))
            });
            let (module, spelled, role) = known.with_context(|| {
                format!(
                    "{file}: tensor {stored} is no part of a LoRA for this family; {HOW_TO_MERGE}"
                )
            })?;
            ensure!(
                [Dtype::BF16, Dtype::F16, Dtype::F32].contains(&tensor.dtype),
                "{file}: tensor {stored} has type {}, where floats of 16 or 32 bits are needed",
                tensor.dtype
            );
            if family.vision.is_some() {
                spellings.insert(module.clone(), unwrapped(&spelled));
            }
            let digest = tensor.digest();
            if let Some(other) = modules.entry(module).or_default().insert(role, tensor) {
                ensure!(
                    other.digest() == digest,
                    "{file}: tensors {} and {stored} stand for one, and differ",
                    other.name
                );
            }
        }
        Ok(Self {
            directory: directory.clone(),
            settings,
            modules,
            spellings,
            config_files: index.config_files(&slices)?,
            missing_for_runtime: index.missing_for_runtime,
        })
    }

    /// `base`, which is of this `family`, with the adapter.
    pub fn apply(&self, base: &Checkpoint, family: &Family) -> Result<Checkpoint> {
        let mut model = native::standardised(base, family).into_owned();
        let [embedding, head] =
            [family.embedding, family.lm_head].map(|path| format!("{path}.weight"));
        let tied = native::is_on(&model.config, "tie_word_embeddings");
        if tied {
            ensure!(
                !model.tensors.contains_key(&head) || is_copy(&model, &head, &embedding),
                "the {head} of {} differs from its embedding, so set `tie_word_embeddings` to false in \
                 config.json",
                base.name
            );
            let has =
                |module, role| self.modules.get(module).is_some_and(|own| own.contains_key(&role));
            let is_of_head_alone = |role| has(family.lm_head, role) && !has(family.embedding, role);
            ensure!(
                !self.settings.keeps_tie
                    || ![Role::A, Role::Weight].into_iter().any(is_of_head_alone),
                "{} changes lm_head and not the embedding, which `ensure_weight_tying` contradicts; \
                 set that to false",
                self.directory.name
            );
            // A matrix that was saved as it lay in the model is the one that both share.
            let shared = [family.lm_head, family.embedding].into_iter().find_map(|module| {
                self.modules
                    .get(module)
                    .filter(|_| !self.settings.saves(module))?
                    .get(&Role::Weight)
            });
            let shared = shared.map_or_else(|| model.tensor(&embedding), Ok)?.clone();
            model.tensors.extend([(embedding.clone(), shared.clone()), (head.clone(), shared)]);
        }
        let mut changed = 0;
        for (name, module) in &self.modules {
            changed += self.change(&mut model, name, module, family).with_context(|| {
                format!("cannot apply {} to {}", self.directory.name, base.name)
            })?;
        }
        ensure!(
            changed > 0,
            "{} changes nothing: it has no tensor for the modules that {} chooses; save it again",
            self.directory.name,
            adapter::CONFIG
        );
        self.warn_of_missing_modules(&model, family)?;

        let table = model.tensor(&embedding)?.clone();
        let mut changes = Vec::<(_, Value)>::new();
        if tied && (self.settings.keeps_tie || is_copy(&model, &head, &embedding)) {
            model.tensors.remove(&head);
        } else if tied {
            changes.push(("tie_word_embeddings", false.into()));
        }
        if native::standardised(base, family).tensor(&embedding)?.shape != table.shape {
            changes.push(("vocab_size", table.shape.first().copied().into()));
        }
        if !changes.is_empty() {
            let changes =
                || changes.iter().map(|&(key, ref value)| (key.to_owned(), value.clone()));
            model.config.extend(changes());
            if let Some(Value::Object(nest)) = model.config.get_mut(native::TEXT_CONFIG) {
                nest.extend(changes());
            }
            let file = stored::json(&self.directory.store, &model.config)?;
            model.config_files.insert(TreePath::new(CONFIG)?, file);
        }
        self.replace_tokenizer(&mut model);
        Ok(model)
    }

    /// What the settings call the module `name`.
    fn spelled<'a>(&'a self, name: &'a str) -> &'a str {
        self.spellings.get(name).map_or(name, String::as_str)
    }

    /// Changes the tensors of one module, and gives their number.
    fn change(
        &self,
        model: &mut Checkpoint,
        name: &str,
        module: &Module,
        family: &Family,
    ) -> Result<usize> {
        let is_table = [family.embedding, family.lm_head].contains(&name);
        let mut changed = 0;
        for (role, part) in [(Role::Weight, "weight"), (Role::Bias, "bias")] {
            let Some(new) = module.get(&role) else { continue };
            let old = tensor_of(model, name, part)?;
            // Only the vocabulary may have another size.
            let fixed = usize::from(is_table);
            ensure!(
                new.shape.get(fixed..) == old.shape.get(fixed..),
                "tensor {} has shape {:?}, but replaces one of {:?}",
                new.name,
                new.shape,
                old.shape
            );
            *old = new.clone();
            changed += 1;
        }
        let Some(some) =
            [Role::A, Role::B, Role::Magnitudes].iter().find_map(|role| module.get(role))
        else {
            return Ok(changed);
        };
        let is_tied_head = self.settings.keeps_tie
            && name == family.lm_head
            && native::is_on(&model.config, "tie_word_embeddings");
        let base = tensor_of(model, name, "weight")?;
        if is_tied_head {
            return Ok(changed);
        }
        if !self.settings.targets(self.spelled(name))? {
            warn(format_args!(
                "{} is left out, as by PEFT: {} does not choose {name}",
                some.name,
                adapter::CONFIG
            ));
            return Ok(changed);
        }
        let is_embedding = name == family.embedding || name.ends_with(".pos_embed");
        let merge = self.merge(base.clone(), name, module, is_embedding)?;
        base.file = format!("{} with {}", base.file, self.directory.name).into();
        base.recipe = Some(Recipe::Merged(merge.into()).into());
        Ok(changed + 1)
    }

    /// The recipe for the matrix `base` of the module `name`, after checking that all shapes fit.
    fn merge(
        &self,
        base: Tensor,
        name: &str,
        module: &Module,
        is_embedding: bool,
    ) -> Result<Merge> {
        let (rank, scale) = self.settings.rank_and_scale(self.spelled(name))?;
        let is_float = [Dtype::BF16, Dtype::F16, Dtype::F32].contains(&base.dtype);
        let (true, &[rows @ (1..), columns @ (1..)]) = (is_float, &base.shape[..]) else {
            bail!(
                "{name} has a LoRA, but is no matrix of floats: it is {} of shape {:?}; merge the adapter \
                 with PEFT's merge_and_unload, and build the result",
                base.dtype,
                base.shape
            );
        };
        let [outputs, inputs] = if is_embedding { [columns, rows] } else { [rows, columns] };
        let take = |role, what: &str, shape: &[u64]| {
            let tensor = module.get(&role).with_context(|| format!("{name} has no {what}"))?;
            ensure!(
                tensor.shape == shape,
                "tensor {} has shape {:?}, but the model and the rank `r` call for {shape:?}; check \
                 that the adapter was trained on this model",
                tensor.name,
                tensor.shape
            );
            Ok(tensor.clone())
        };
        let is_dora = self.settings.is_dora;
        ensure!(
            !is_dora || !is_embedding,
            "DoRA (`use_dora`) on the embedding is not supported; {HOW_TO_MERGE}"
        );
        ensure!(
            is_dora || !module.contains_key(&Role::Magnitudes),
            "{name} has DoRA's magnitudes, but `use_dora` is false in {}",
            adapter::CONFIG
        );
        let magnitudes = is_dora.then(|| {
            take(Role::Magnitudes, "magnitudes, which DoRA (`use_dora`) needs", &[outputs])
        });
        Ok(Merge {
            a: take(Role::A, "lora_A", &[rank, inputs])?,
            b: take(Role::B, "lora_B", &[outputs, rank])?,
            magnitudes: magnitudes.transpose()?,
            base,
            scale,
            is_transposed: is_embedding,
        })
    }

    /// PEFT only warns of a module that it chooses and finds no tensors for.
    fn warn_of_missing_modules(&self, model: &Checkpoint, family: &Family) -> Result<()> {
        let mut missing = Vec::new();
        let matrices = model.tensors.iter().filter(|(_, tensor)| tensor.shape.len() == 2);
        for name in matrices.filter_map(|(name, _)| name.strip_suffix(".weight")) {
            let has_lora =
                self.modules.get(name).is_some_and(|module| module.contains_key(&Role::A));
            if !has_lora && name.starts_with(family.layers) && self.settings.targets(name)? {
                missing.push(name);
            }
        }
        if let Some(first) = missing.first() {
            warn(format_args!(
                "{} has no LoRA for {} of the modules that {} chooses, such as {first}; they stay as they are",
                self.directory.name,
                missing.len(),
                adapter::CONFIG
            ));
        }
        Ok(())
    }

    /// The adapter's own tokenizer, chat template and settings of generation take the place of the
    /// model's. Of those, no file is kept that a runtime would prefer to the adapter's.
    fn replace_tokenizer(&self, model: &mut Checkpoint) {
        let has = |what: &str| {
            ["tokenizer", "chat template"].contains(&what)
                && !self.missing_for_runtime.iter().any(|missing| missing == what)
        };
        let is_template = |path: &TreePath| path.as_str().contains("chat_template");
        model.config_files.retain(|path, _| match is_template(path) {
            true => !has("chat template"),
            false => {
                !has("tokenizer")
                    || !runtime_files::is_of_tokenizer(path.as_str())
                    || path.as_str() == TOKENIZER_CONFIG
            }
        });
        let own = self.config_files.iter().filter(|(path, _)| {
            let path = path.as_str();
            runtime_files::is_of_tokenizer(path)
                || path.ends_with(".py")
                || path == "generation_config.json"
        });
        model.config_files.extend(own.map(|(path, source)| (path.clone(), source.clone())));
        model
            .missing_for_runtime
            .retain(|missing| !has(missing.split(" of ").next().unwrap_or(missing)));
        // The model's template may have been in the tokenizer's settings, which are replaced.
        let is_lost = !has("chat template")
            && self.config_files.contains_key(TOKENIZER_CONFIG)
            && !model.config_files.keys().any(is_template);
        if is_lost && !model.missing_for_runtime.iter().any(|missing| missing == "chat template") {
            model.missing_for_runtime.push("chat template".to_owned());
        }
    }
}

/// The `part` of a `module` that an adapter changes.
fn tensor_of<'a>(model: &'a mut Checkpoint, module: &str, part: &str) -> Result<&'a mut Tensor> {
    model.tensors.get_mut(&format!("{module}.{part}")).with_context(|| {
        format!(
            "the model has no {module}.{part}; check that the adapter was trained on this model"
        )
    })
}
