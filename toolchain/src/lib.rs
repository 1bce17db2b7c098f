//! Installs and identifies the outside tools that mlkiln drives.
