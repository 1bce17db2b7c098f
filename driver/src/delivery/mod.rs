//! Putting outputs into `out/`, and taking them out again.
//!
//! A delivered folder changes as a whole: its files and its manifest agree, whatever is killed or
//! runs beside it. The manifest is the record of which files are mlkiln's. All other files in the
//! folder are the user's, and stay. Nothing is synced to disk: after a power cut, the next build
//! delivers again whatever `stat` shows to have changed.
//!
//! A folder is named by its path below `out/`: `TARGET`, or `TARGET/pieces/PIECE/STEP`.

mod change;
mod clean;
mod deliveries;
mod out_folder;
mod owner;
mod pieces;
mod stamps;
mod stand_in;

pub use clean::clean;
pub(crate) use deliveries::Deliveries;
pub(crate) use pieces::folder_of_piece;
