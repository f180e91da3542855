//! Copies to and from device memory.
//!
//! Such memory changes by itself, and each access is a bus transaction, so no Rust reference may
//! point at it: every access is volatile, and aligned to its width.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::{Ordering, fence};

use barswap_core::Range;
use memmap2::{MmapOptions, MmapRaw};

const WORD: usize = size_of::<u64>();

pub struct Mapping(MmapRaw);

impl Mapping {
    pub fn new(file: &File, range: Range) -> io::Result<Self> {
        let length = usize::try_from(range.size()).map_err(io::Error::other)?;
        MmapOptions::new().offset(range.start()).len(length).map_raw(file).map(Self)
    }

    pub fn read(&self) -> Vec<u8> {
        let mut data = Vec::with_capacity(self.0.len());
        while data.len() < self.0.len() {
            let place = self.0.as_ptr().wrapping_add(data.len());
            if self.has_word_at(data.len()) {
                // SAFETY: the word is aligned and within the mapping, which lives as long as `self`.
                data.extend(unsafe { place.cast::<u64>().read_volatile() }.to_ne_bytes());
            } else {
                // SAFETY: the loop's condition puts the byte within the mapping.
                data.push(unsafe { place.read_volatile() });
            }
        }
        data
    }

    /// Fills the mapping, and returns once the device has it all.
    pub fn write(&self, data: &[u8]) {
        assert_eq!(data.len(), self.0.len());
        let mut done = 0;
        while done < data.len() {
            let place = self.0.as_mut_ptr().wrapping_add(done);
            if let Some(word) = data[done..].first_chunk().filter(|_| self.has_word_at(done)) {
                // SAFETY: the word is aligned and within the mapping, which is writable.
                unsafe { place.cast::<u64>().write_volatile(u64::from_ne_bytes(*word)) };
                done += WORD;
            } else {
                // SAFETY: `done` is below the length of `data`, and so of the mapping.
                unsafe { place.write_volatile(data[done]) };
                done += 1;
            }
        }
        // Writes are posted. A read cannot pass them, so none is in flight when the slot is swapped.
        fence(Ordering::SeqCst);
        // SAFETY: a mapping is never empty, since a `Range` is not.
        unsafe { self.0.as_ptr().read_volatile() };
    }

    fn has_word_at(&self, offset: usize) -> bool {
        (self.0.as_ptr().addr() + offset).is_multiple_of(WORD) && offset + WORD <= self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn every_alignment_copies_its_bytes_and_no_others() {
        for (start, length) in (4088..4097).flat_map(|start| (1..20).map(move |n| (start, n))) {
            let file = tempfile::tempfile().unwrap();
            file.set_len(8192).unwrap();
            let data: Vec<u8> = (1..=length).collect();
            let mapping = Mapping::new(&file, Range::sized(start, length.into()).unwrap()).unwrap();
            mapping.write(&data);
            assert_eq!(mapping.read(), data);
            let mut around = vec![0xff; data.len() + 2];
            file.read_exact_at(&mut around, start - 1).unwrap();
            assert_eq!(around, [&[0], data.as_slice(), &[0]].concat());
        }
    }
}
