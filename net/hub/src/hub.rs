//! The model hubs, and what each calls things.

/// A service that models come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Hub {
    HuggingFace,
    ModelScope,
}

/// A hub's words, for names and messages.
pub(crate) struct Words {
    pub name: &'static str,
    /// What a model's name starts with in Build.toml.
    pub prefix: &'static str,
    pub default_branch: &'static str,
    pub endpoint_variable: &'static str,
    pub token_variable: &'static str,
    /// The variable that keeps mlkiln to the hub's cache. ModelScope's client has none.
    pub offline_variable: &'static str,
}

impl Hub {
    pub const ALL: [Hub; 2] = [Hub::HuggingFace, Hub::ModelScope];

    /// Why something cannot be had offline.
    pub fn not_cached(self) -> String {
        let Words { name, offline_variable, .. } = self.words();
        format!("it is not in the {name} cache, and {offline_variable} is set")
    }

    pub fn words(self) -> Words {
        let [hugging_face, model_scope] = mlkiln_plan::HUB_PREFIXES;
        match self {
            Hub::HuggingFace => Words {
                name: "Hugging Face",
                prefix: hugging_face,
                default_branch: "main",
                endpoint_variable: "HF_ENDPOINT",
                token_variable: "HF_TOKEN",
                offline_variable: "HF_HUB_OFFLINE",
            },
            Hub::ModelScope => Words {
                name: "ModelScope",
                prefix: model_scope,
                default_branch: "master",
                endpoint_variable: "MODELSCOPE_ENDPOINT",
                token_variable: "MODELSCOPE_API_TOKEN",
                offline_variable: "MLKILN_MODELSCOPE_OFFLINE",
            },
        }
    }
}
