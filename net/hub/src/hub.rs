//! The model hubs, and what each calls things.

/// A service that models come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Hub {
    HuggingFace,
    ModelScope,
}

/// A hub's words, for names and messages.
pub(crate) struct Words {
    /// What a model's name starts with in Build.toml.
    pub prefix: &'static str,
    pub default_branch: &'static str,
    pub endpoint_variable: &'static str,
    pub token_variable: &'static str,
}

impl Hub {
    pub const ALL: [Hub; 2] = [Hub::HuggingFace, Hub::ModelScope];

    pub fn words(self) -> Words {
        let [hugging_face, model_scope] = mlkiln_plan::HUB_PREFIXES;
        match self {
            Hub::HuggingFace => Words {
                prefix: hugging_face,
                default_branch: "main",
                endpoint_variable: "HF_ENDPOINT",
                token_variable: "HF_TOKEN",
            },
            Hub::ModelScope => Words {
                prefix: model_scope,
                default_branch: "master",
                endpoint_variable: "MODELSCOPE_ENDPOINT",
                token_variable: "MODELSCOPE_API_TOKEN",
            },
        }
    }
}
