//! Putting outputs into `out/`, and taking them out again.
//!
//! A delivered folder changes as a whole: its files and its manifest agree, whatever is killed or
//! runs beside it. The manifest is the record of which files are mlkiln's. All other files in the
//! folder, and those that were edited, are the user's: they stay, or are moved to `out/.kept/`.
//! Nothing is synced to disk: after a power cut, the next build
//! delivers again whatever `stat` shows to have changed.
//!
//! A folder is named by its path below `out/`: `TARGET`, or `TARGET/pieces/PIECE/STEP`.

mod change;
mod clean;
mod currency;
mod deliveries;
mod kept;
mod out_folder;
mod owner;
mod pieces;
mod stamps;
mod stand_in;

pub use clean::{clean, leftovers, leftovers_in_scope};
pub(crate) use currency::OutAsItIs;
pub use currency::State;
pub(crate) use deliveries::{Completed, Deliveries, output_folders};
pub(crate) use pieces::{PIECES, folder_of_piece};
