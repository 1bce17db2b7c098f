//! The one reader of a target's model: it opens the model, applies its adapter, checks both against
//! the settings, and chooses the front end.
//!
//! `build` reads through it, and so do `init`, `inspect` and `convert --dry_run`, which therefore accept
//! and refuse the same.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mlkiln_checkpoint::adapter::{self, HOW_TO_MERGE};
use mlkiln_plan::{Planner, Settings};

use crate::adapter::Adapter;
use crate::checkpoint::Checkpoint;
use crate::gguf::Gguf;
use crate::location::{Finder, Location};
use crate::native::{self, Family};
use crate::options::Options;
use crate::summary::Summary;
use crate::{gguf_preview, pitfalls, route, stated};

/// A model as its files have it.
#[derive(Clone)]
pub enum Stored {
    /// In the Hugging Face layout.
    Folder(Arc<Checkpoint>),
    Gguf(Arc<Gguf>),
}

/// A model that has been opened, but not held against a target's settings.
pub struct Opened {
    pub location: Location,
    pub stored: Stored,
    /// False if only the settings of a model on the hub were read.
    pub has_tensors: bool,
    /// Whether weights on the hub are downloaded, as for a build.
    pub downloads: bool,
}

/// A model that is ready for its front end.
pub enum Read {
    Native(Arc<Checkpoint>),
    Bridged(Stored),
}

impl Opened {
    /// Opens the model, once for all targets. Unless it `downloads`, the weights stay on the hub.
    pub fn new(finder: Finder, downloads: bool) -> Result<Self> {
        Self::at(finder, finder.find("model")?.context("`model` is not set")?, downloads)
    }

    fn at(finder: Finder, location: Location, downloads: bool) -> Result<Self> {
        let Location { written, directory, gguf, revision } = &location;
        let has_tensors = downloads || revision.is_none() || gguf.is_some();
        let id = format!("{written} {}", directory.identity());
        let planner = finder.planner;
        let stored = match gguf {
            Some(file) => Stored::Gguf(open_gguf(planner, &location, file, written, downloads)?),
            None if has_tensors => {
                Stored::Folder(planner.shared(&id, || Checkpoint::open(directory))?)
            }
            None => Stored::Folder(Checkpoint::open_settings(directory)?.into()),
        };
        Ok(Self { location, stored, has_tensors, downloads })
    }

    /// What the model says about itself.
    pub fn summary(&self) -> Result<Summary> {
        match &self.stored {
            Stored::Gguf(gguf) => Ok(Summary::of_gguf(gguf)),
            Stored::Folder(checkpoint) => Summary::of_config(&checkpoint.config)
                .with_context(|| format!("cannot use {}", checkpoint.config_name())),
        }
    }

    /// Why upstream's converters are needed for the model.
    pub fn obstacle(&self) -> Option<String> {
        match &self.stored {
            Stored::Gguf(gguf) => gguf.obstacle(),
            Stored::Folder(checkpoint) => native::obstacle(checkpoint),
        }
    }

    /// Checks the model for the target, whose `options` get what a GGUF file decides. `toolchain` is the
    /// version of tpu_mlir.
    pub fn read(&self, finder: Finder, options: &mut Options, toolchain: &str) -> Result<Read> {
        let settings = finder.settings;
        pitfalls::check_settings(settings, options)?;
        let adapter = finder.find("adapter")?;
        let mut obstacle = self.obstacle();
        match &self.stored {
            Stored::Folder(checkpoint) => {
                self.refuse_unnamed_adapter(settings, adapter.as_ref())?;
                pitfalls::check_checkpoint(settings, options, checkpoint)?;
                route::check_family(settings, options, checkpoint, toolchain)?;
            }
            Stored::Gguf(_) if options.mmproj.is_some() => {
                obstacle = Some("a vision model".to_owned())
            }
            Stored::Gguf(_) => {}
        }
        if let Ok(summary) = self.summary() {
            pitfalls::warn_of_missing_towers(settings, options, &summary.family);
        }
        let bridged_for = route::why_bridged(settings, options, obstacle, toolchain)?;
        if let Stored::Gguf(gguf) = &self.stored {
            stated::gguf::check(&gguf.header, options.seq_length, bridged_for.is_none())
                .with_context(|| format!("cannot use {}", gguf.name))?;
            if gguf.is_quantised() {
                pitfalls::check_group_size(settings, options, native::GGUF_GROUP)?;
            }
        }
        match bridged_for {
            Some(reason) if adapter.is_some() => {
                let message = format_args!(
                    "only the Rust front end merges an `adapter`, and upstream's converter is used for {reason}"
                );
                bail!(settings.problem("adapter", message).help(HOW_TO_MERGE))
            }
            Some(_) => {
                pitfalls::refuse_native_keys(settings, options)?;
                if let Stored::Folder(checkpoint) = &self.stored {
                    pitfalls::check_bridged(settings, options, checkpoint, &self.summary()?)?;
                    pitfalls::warn_of_missing_files(settings, checkpoint);
                }
                Ok(Read::Bridged(self.stored.clone()))
            }
            None => {
                let checkpoint = self.adapted(finder, adapter)?;
                if let Stored::Gguf(gguf) = &self.stored {
                    follow_gguf(options, gguf);
                    pitfalls::check_groups_fit(settings, options, &checkpoint)?;
                }
                pitfalls::warn_of_missing_files(settings, &checkpoint);
                Ok(Read::Native(checkpoint))
            }
        }
    }

    /// The model as the Rust front end reads it, with the `adapter` if there is one.
    fn adapted(&self, finder: Finder, adapter: Option<Location>) -> Result<Arc<Checkpoint>> {
        let Finder { planner, settings } = finder;
        let mut checkpoint = match &self.stored {
            Stored::Folder(checkpoint) => checkpoint.clone(),
            Stored::Gguf(gguf) => {
                gguf.checkpoint().with_context(|| format!("cannot use {}", gguf.name))?.into()
            }
        };
        let family = checkpoint.model_type().and_then(Family::find);
        if let (Some(Location { written, directory, gguf, .. }), Some(family)) = (adapter, family) {
            if gguf.is_some() {
                let problem = settings.problem("adapter", "an adapter in GGUF is not supported");
                bail!(problem.help("name the PEFT folder that it was converted from"));
            }
            if self.summary()?.quantisation.is_some() && !checkpoint.is_gguf {
                let message = format_args!(
                    "an `adapter` cannot be merged into {}, which is already quantised",
                    checkpoint.name
                );
                bail!(
                    settings
                        .problem("adapter", message)
                        .help("name the model that it was quantised from, and set `quantize`")
                );
            }
            if self.has_tensors {
                let id = format!("{written} {} {}", directory.identity(), family.model_type);
                checkpoint = planner
                    .shared(&id, || Adapter::open(&directory, family))?
                    .apply(&checkpoint, family)?
                    .into();
            }
        }
        Ok(checkpoint)
    }

    /// transformers applies an adapter that lies in the model's folder.
    fn refuse_unnamed_adapter(&self, settings: &Settings, named: Option<&Location>) -> Result<()> {
        let Location { written, directory, .. } = &self.location;
        let Some(file) = directory.paths.iter().find(|file| adapter::is_file(file)) else {
            return Ok(());
        };
        let help = match named {
            Some(named) if named.directory.identity() == directory.identity() => return Ok(()),
            None if settings.has("adapter") => return Ok(()),
            Some(_) => "only one adapter is merged: move that one out of the folder".to_owned(),
            None => format!(
                "write `adapter = {written:?}` to merge it, or `adapter = false` for the \
                 model without it"
            ),
        };
        let message =
            format_args!("{written} holds an adapter ({file}), which would not be merged");
        bail!(settings.problem("model", message).help(help))
    }
}

/// Opens the GGUF `file` in the folder of `location`, once for all targets. Messages call it `name`.
/// Unless it `downloads`, only the header is fetched.
pub fn open_gguf(
    planner: &Planner,
    location: &Location,
    file: &str,
    name: &str,
    downloads: bool,
) -> Result<Arc<Gguf>> {
    if !downloads {
        return gguf_preview::open(planner, location, file, name);
    }
    let id = format!("{name} {}", location.directory.identity());
    planner.shared(&id, || Gguf::open(&location.directory, file, name))
}

/// Gives `options` the groups of a quantised GGUF file, and its bits unless `quantize` is set.
pub fn follow_gguf(options: &mut Options, gguf: &Gguf) {
    if gguf.is_quantised() {
        let summary = Summary::of_gguf(gguf);
        let own = summary.quantisation.as_ref().and(summary.suggested_mode(true).parse().ok());
        options.quantize = options.quantize.or(own);
        options.q_group_size = native::GGUF_GROUP;
    }
}

/// The model that the target's `reference` names, with the target's adapter.
pub fn open_reference(finder: Finder) -> Result<Option<Arc<Checkpoint>>> {
    let Some(location) = finder.find("reference")? else { return Ok(None) };
    let opened = Opened::at(finder, location, true)?;
    if let Some(obstacle) = opened.obstacle() {
        let message =
            format_args!("the Rust front end reads a `reference`, and cannot read {obstacle}");
        bail!(finder.settings.problem("reference", message));
    }
    let seq_length = finder.settings.integer("seq_length").unwrap_or_default();
    let checked = match &opened.stored {
        Stored::Folder(checkpoint) => stated::config::check(&checkpoint.config, true, seq_length),
        Stored::Gguf(gguf) => stated::gguf::check(&gguf.header, seq_length, true),
    };
    checked.with_context(|| format!("cannot use {}", opened.location.written))?;
    opened.adapted(finder, finder.find("adapter")?).map(Some)
}
