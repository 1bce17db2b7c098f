//! Making a write through a memory map show in a file's times.
//!
//! Linux sets a mapped file's times when a clean page is first written to. Further writes to that
//! page set nothing until it has been written to disk. So times vouch for a file's bytes only from
//! a moment at which it had no dirty page, and never on a file system that lives in memory.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// Flushing a clean file takes a few microseconds. One that takes this long waited for the disk.
const DISK_WAIT: Duration = Duration::from_micros(100);

/// After this many waits, the whole file system is flushed once, since thousands of new files
/// would otherwise wait for the disk one by one.
const WAITS_BEFORE_FULL_FLUSH: u32 = 256;

/// `statfs` types on which a flush proves nothing: tmpfs, ramfs, hugetlbfs, and overlayfs, which
/// gets as far as this test only if the layer below it may be one of the others.
const WITHOUT_WRITEBACK: [u32; 4] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6, 0x794c_7630];

/// `struct fiemap` of linux/fiemap.h, without room for extents.
#[repr(C)]
#[derive(Default)]
struct ExtentQuery {
    start: u64,
    length: u64,
    flags: u32,
    extents_found: u32,
    extents_wanted: u32,
    reserved: u32,
}

const FS_IOC_FIEMAP: libc::Ioctl = libc::_IOWR::<ExtentQuery>(b'f' as u32, 11);
const FIEMAP_FLAG_SYNC: u32 = 1;

/// Writes the dirty pages of `file` to disk. Gives whether every later write to the file will
/// change its times. The file may be open for reading only.
pub fn flush_mapped_writes(file: &File) -> bool {
    let has_writeback = || {
        rustix::fs::fstatfs(file)
            .is_ok_and(|found| !WITHOUT_WRITEBACK.contains(&(found.f_type as u32)))
    };
    let began = Instant::now();
    let flushed = write_dirty_pages(file) || (has_writeback() && file.sync_data().is_ok());
    static WAITS: AtomicU32 = AtomicU32::new(0);
    if began.elapsed() > DISK_WAIT
        && WAITS.fetch_add(1, Ordering::Relaxed) == WAITS_BEFORE_FULL_FLUSH
    {
        // This only saves time: each later file is still flushed by itself.
        let _ = rustix::fs::syncfs(file);
    }
    flushed
}

/// Asks where the file lies on disk, which ext4, XFS and Btrfs answer after writing its pages.
///
/// Unlike `fdatasync`, this commits no journal and empties no disk's cache, which matters for many
/// small files. An overlay passes it to the layer that holds the file, even when mounted `volatile`.
fn write_dirty_pages(file: &File) -> bool {
    let mut query = ExtentQuery { length: 1, flags: FIEMAP_FLAG_SYNC, ..ExtentQuery::default() };
    // SAFETY: the descriptor is open, and with no extents wanted the kernel writes only to `query`.
    unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &raw mut query) == 0 }
}
