//! Where each buffer lies in the working memory.
//!
//! Buffers of all types share the same bytes. A kernel reads only what was last written there, in
//! the type that it was written in, so the C keeps within the rules of strict aliasing.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use mlkiln_stablehlo::Element;

use super::memory::{BufferId, Home, Lifetimes, Memory};
use crate::options::Profile;

/// With more buffers, they are placed in order of time, which needs no search of them all.
const MOST_BY_SIZE: usize = 8192;
/// How many pairs of buffers the search for a better order may compare.
const SEARCH_BUDGET: usize = 20_000_000;
const MOST_ATTEMPTS: usize = 400;
/// The host's buffers of this size or more start on a cache line, which wastes at most 3% of them.
const ALIGNED_FROM: usize = 2048;
const CACHE_LINE: usize = 64;

/// The layout of the working memory.
pub struct Arena {
    /// The types that its buffers are stored in.
    pub elements: BTreeSet<Element>,
    /// Where each buffer starts, in bytes.
    pub offsets: HashMap<BufferId, usize>,
    /// Its size, a multiple of that of each type. It is never 0, as no C type's is.
    pub bytes: usize,
    /// The most bytes that are in use at once: no layout could be smaller.
    pub live_bytes: usize,
}

/// A buffer that needs a place.
#[derive(Clone, Copy)]
struct Request {
    buffer: BufferId,
    bytes: usize,
    alignment: usize,
    /// The first and the last step at which it is alive.
    first: usize,
    last: usize,
}

impl Arena {
    /// Places the largest buffers first. While that leaves room unused, it tries again with the
    /// buffer that ended highest placed earlier.
    pub fn plan(memory: &Memory, lifetimes: &Lifetimes, profile: Profile) -> Self {
        let mut elements = BTreeSet::new();
        let mut requests = Vec::new();
        for (&buffer, &(first, last)) in lifetimes {
            if matches!(memory[buffer].home, Home::Arena) {
                let element = profile.storage(memory[buffer].element);
                let bytes = memory[buffer].count.max(1) * element.bytes();
                let is_aligned = profile == Profile::Host && bytes >= ALIGNED_FROM;
                let alignment = if is_aligned { CACHE_LINE } else { element.bytes() };
                elements.insert(element);
                requests.push(Request { buffer, bytes, alignment, first, last });
            }
        }
        let live_bytes = most_alive(&requests);
        let by_size = requests.len() <= MOST_BY_SIZE;
        requests.sort_by_key(|r| (Reverse(if by_size { r.bytes } else { 0 }), r.first));
        let mut best = (usize::MAX, HashMap::new());
        let attempts = (SEARCH_BUDGET / requests.len().max(1).pow(2)).clamp(1, MOST_ATTEMPTS);
        for attempt in 0..attempts {
            let offsets = place(&requests, by_size);
            let ends = offsets.iter().zip(&requests).map(|(offset, r)| offset + r.bytes);
            let (end, highest) = ends.zip(0..).max().unwrap_or_default();
            if end < best.0 {
                best = (end, requests.iter().map(|r| r.buffer).zip(offsets).collect());
            }
            if best.0 <= live_bytes + live_bytes / 50 {
                break;
            }
            // Moving it by varying distances keeps two buffers from trading places for ever.
            requests[highest * (attempt % 3) / 3..=highest].rotate_right(1);
        }
        let widest = elements.iter().map(|element| element.bytes()).max().unwrap_or(1);
        let bytes = best.0.max(1).next_multiple_of(widest);
        Self { elements, offsets: best.1, bytes, live_bytes }
    }
}

fn most_alive(requests: &[Request]) -> usize {
    let changes = |r: &Request| [(r.first, r.bytes as i64), (r.last + 1, -(r.bytes as i64))];
    let mut changes: Vec<_> = requests.iter().flat_map(changes).collect();
    changes.sort_unstable();
    let totals = changes.iter().scan(0, |total, (_, change)| {
        *total += change;
        Some(*total)
    });
    totals.max().unwrap_or(0) as usize
}

/// Gives each request in turn the tightest gap among those that are alive with it.
fn place(requests: &[Request], in_any_order: bool) -> Vec<usize> {
    let mut placed: Vec<(usize, Request)> = Vec::new();
    let place_one = |request: &Request| {
        placed.retain(|(_, other)| in_any_order || other.last >= request.first);
        let meets = |other: &Request| other.first <= request.last && request.first <= other.last;
        let mut free = 0usize;
        let mut tightest = None;
        for (start, other) in placed.iter().filter(|(_, other)| meets(other)) {
            if *start >= free + request.bytes {
                let gap = (start - free, free);
                tightest = Some(tightest.map_or(gap, |known: (usize, usize)| known.min(gap)));
            }
            free = free.max((start + other.bytes).next_multiple_of(request.alignment));
        }
        let offset = tightest.map_or(free, |(_, offset)| offset);
        placed.insert(placed.partition_point(|other| other.0 < offset), (offset, *request));
        offset
    };
    requests.iter().map(place_one).collect()
}
