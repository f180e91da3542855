//! A die's memory as the host sees it: a route that goes through neither barswap nor the guest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The sparse file behind a die's big BAR.
pub struct DieMemory {
    path: PathBuf,
    file: File,
    size: u64,
    signature: u32,
}

impl DieMemory {
    pub(super) fn create(dir: &Path, index: usize, size: u64) -> Self {
        let path = dir.join(format!("die{index}"));
        let file = File::create_new(&path).expect("the temporary folder is writable");
        let signature = 0xd1e0_0000 + u32::try_from(index).expect("a rig has few dies");
        let memory = Self { path, file, size, signature };
        memory.write(0, &signature.to_le_bytes());
        memory.write(size - 32, &signature.to_le_bytes().repeat(8));
        memory
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// What its first 32-bit word and its last eight hold at boot, and no other die's do.
    pub fn signature(&self) -> u32 {
        self.signature
    }

    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset).expect("the range is inside the die");
        bytes
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        self.file.write_all_at(bytes, offset).expect("the temporary folder has room");
    }
}
