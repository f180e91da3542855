//! Writes GGUF files whose tensor data is one hole, so that a 70B model takes no disk.

use std::fs;
use std::path::Path;

/// A tensor type: its number, and the elements and bytes of its block.
#[derive(Clone, Copy, Debug)]
pub struct Type(pub u32, pub u64, pub u64);

pub const F32: Type = Type(0, 1, 4);
pub const F16: Type = Type(1, 1, 2);
pub const Q8_0: Type = Type(8, 32, 34);
pub const Q4_K: Type = Type(12, 256, 144);
pub const MATRIX_TYPES: [Type; 24] = [
    F16,
    Type(2, 32, 18),
    Type(3, 32, 20),
    Type(6, 32, 22),
    Type(7, 32, 24),
    Q8_0,
    Type(10, 256, 84),
    Type(11, 256, 110),
    Q4_K,
    Type(13, 256, 176),
    Type(14, 256, 210),
    Type(16, 256, 66),
    Type(17, 256, 74),
    Type(18, 256, 98),
    Type(19, 256, 50),
    Type(20, 32, 18),
    Type(21, 256, 110),
    Type(22, 256, 82),
    Type(23, 256, 136),
    Type(29, 256, 56),
    Type(30, 1, 2),
    Type(34, 256, 54),
    Type(35, 256, 66),
    Type(39, 32, 17),
];

const ALIGNMENT: u64 = 32;

#[derive(Clone, Debug, Default)]
pub struct Gguf {
    /// Each key with its encoded type and value.
    pub metadata: Vec<(String, Vec<u8>)>,
    pub tensors: Vec<(String, Vec<u64>, Type)>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn word(number: u64) -> [u8; 4] {
    u32::try_from(number)
        .expect("a test's numbers fit 32 bits")
        .to_le_bytes()
}

impl Gguf {
    /// Sets a key to the bytes of a value of the type numbered `kind`.
    pub fn raw(&mut self, key: &str, kind: u32, value: &[u8]) {
        self.remove(key);
        self.metadata
            .push((key.to_owned(), [&kind.to_le_bytes(), value].concat()));
    }

    pub fn remove(&mut self, name: &str) {
        self.metadata.retain(|(key, _)| key != name);
        self.tensors.retain(|(tensor, ..)| tensor != name);
    }

    pub fn number(&mut self, key: &str, number: u64) {
        self.raw(key, 4, &word(number));
    }

    pub fn float(&mut self, key: &str, number: f32) {
        self.raw(key, 6, &number.to_le_bytes());
    }

    pub fn flag(&mut self, key: &str, flag: bool) {
        self.raw(key, 7, &[flag.into()]);
    }

    pub fn text(&mut self, key: &str, text: &str) {
        self.raw(key, 8, &string(text));
    }

    pub fn numbers(&mut self, key: &str, numbers: &[u64]) {
        self.list(
            key,
            5,
            numbers
                .iter()
                .map(|&number| word(number).to_vec())
                .collect(),
        );
    }

    pub fn flags(&mut self, key: &str, flags: &[bool]) {
        self.list(
            key,
            7,
            flags.iter().map(|&flag| vec![flag.into()]).collect(),
        );
    }

    pub fn texts(&mut self, key: &str, texts: impl Iterator<Item = String>) {
        self.list(key, 8, texts.map(|text| string(&text)).collect());
    }

    fn list(&mut self, key: &str, kind: u32, items: Vec<Vec<u8>>) {
        let length = (items.len() as u64).to_le_bytes();
        self.raw(
            key,
            9,
            &[&kind.to_le_bytes()[..], &length, &items.concat()].concat(),
        );
    }

    pub fn tensor(&mut self, name: &str, dimensions: &[u64], kind: Type) {
        self.tensors
            .push((name.to_owned(), dimensions.to_vec(), kind));
    }

    /// Returns the header, and the length of the whole file.
    pub fn encode(&self) -> (Vec<u8>, u64) {
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend((self.tensors.len() as u64).to_le_bytes());
        header.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, value) in &self.metadata {
            header.extend(string(key));
            header.extend(value);
        }
        let mut offset: u64 = 0;
        for (name, dimensions, Type(number, elements, bytes)) in &self.tensors {
            header.extend(string(name));
            header.extend(word(dimensions.len() as u64));
            header.extend(
                dimensions
                    .iter()
                    .flat_map(|dimension| dimension.to_le_bytes()),
            );
            header.extend(number.to_le_bytes());
            header.extend(offset.to_le_bytes());
            let size = dimensions.iter().product::<u64>() / elements * bytes;
            offset += size.next_multiple_of(ALIGNMENT);
        }
        let length = (header.len() as u64).next_multiple_of(ALIGNMENT) + offset;
        (header, length)
    }

    pub fn write(&self, path: &Path) {
        let (header, length) = self.encode();
        write_sparse(path, &header, length);
    }

    /// Returns the parts that llama-gguf-split would make.
    pub fn split(&self, parts: u16) -> Vec<Self> {
        let chunks = self
            .tensors
            .chunks(self.tensors.len().div_ceil(parts.into()));
        let part = |(index, tensors): (u16, &[_])| {
            let metadata = if index == 0 {
                self.metadata.clone()
            } else {
                Vec::new()
            };
            let mut part = Self {
                metadata,
                tensors: tensors.to_vec(),
            };
            part.raw("split.no", 2, &index.to_le_bytes());
            part.raw("split.count", 2, &parts.to_le_bytes());
            part.raw("split.tensors.count", 5, &word(self.tensors.len() as u64));
            part
        };
        (0..).zip(chunks).map(part).collect()
    }
}

pub fn write_sparse(path: &Path, start: &[u8], length: u64) {
    fs::write(path, start).expect("the scratch folder is writable");
    let file = fs::File::options().write(true).open(path);
    file.and_then(|file| file.set_len(length))
        .expect("the file system has sparse files");
}
