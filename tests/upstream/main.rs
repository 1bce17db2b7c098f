//! Comparisons with Sophgo's own tools, which need their Python environment.

mod llm;
