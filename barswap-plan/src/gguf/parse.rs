//! Parses one file's header. No count in it is trusted to size an allocation or a loop.

use std::collections::HashMap;
use std::io::{BufReader, Read, Seek};

use barswap_protocol::size::{KIB, MIB};
use barswap_protocol::text::printable;

use super::{Encoding, Header, MAX_BLOCKS, MAX_DATA_BYTES, Problem, Tensor, Value, foreign};

pub const MAX_TENSORS: u64 = 1 << 16;
/// The largest header, which is ten times that of a model with 256k tokens.
const MAX_HEADER_BYTES: u64 = 160 * MIB;
const MAX_KEYS: u64 = 1 << 12;
const MAX_NAME_BYTES: u64 = KIB;
const MAX_TENSOR_NAME_BYTES: u64 = 128;
const KEPT_TEXT_BYTES: u64 = 128;
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Parses the header of a file of `length` bytes, and checks that its tensors are all there.
pub fn parse(file: impl Read + Seek, length: u64) -> Result<Header, Problem> {
    let mut input = Input {
        file: BufReader::with_capacity(1 << 16, file),
        position: 0,
        length,
    };
    input.preamble()?;
    let tensors = input.count("the number of tensors", MAX_TENSORS)?;
    let keys = input.count("the number of metadata keys", MAX_KEYS)?;

    let mut header = Header {
        metadata: HashMap::new(),
        tensors: Vec::new(),
    };
    for _ in 0..keys {
        let key = input.text("the length of a key", MAX_NAME_BYTES)?;
        let value = input.value()?;
        if header.metadata.contains_key(&key) {
            return Err(Problem::Damaged(format!("the key {key:?} appears twice")));
        }
        header.metadata.insert(key, value);
    }
    let alignment = header
        .number("general.alignment")
        .unwrap_or(DEFAULT_ALIGNMENT);
    if !alignment.is_power_of_two() || alignment > MAX_DATA_BYTES {
        return Err(Problem::Damaged(format!("the alignment is {alignment}")));
    }

    let mut data_bytes: u64 = 0;
    for _ in 0..tensors {
        let tensor = input.tensor()?;
        // llama.cpp too insists that the tensors follow one another.
        let start = data_bytes.next_multiple_of(alignment);
        if input.u64()? != start {
            return Err(Problem::Damaged(format!(
                "tensor {} is out of place",
                tensor.name
            )));
        }
        let end = start.saturating_add(tensor.bytes);
        data_bytes = at_most("the size of the tensors", end, MAX_DATA_BYTES)?;
        header.tensors.push(tensor);
    }
    let needed = input.position.next_multiple_of(alignment) + data_bytes;
    if data_bytes > 0 && length < needed {
        return Err(Problem::TruncatedData {
            length,
            missing: needed - length,
        });
    }
    Ok(header)
}

pub fn at_most(what: &'static str, found: u64, limit: u64) -> Result<u64, Problem> {
    if found > limit {
        return Err(Problem::Damaged(format!(
            "{what} is {found}, past the limit of {limit}"
        )));
    }
    Ok(found)
}

/// A type of value with a fixed size.
#[derive(Clone, Copy)]
enum Scalar {
    Unsigned(u8),
    Signed(u8),
    Float(u8),
}

impl Scalar {
    fn numbered(number: u32) -> Result<Self, Problem> {
        Ok(match number {
            0 | 7 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => {
                return Err(Problem::Damaged(format!(
                    "a value has the unknown type {number}"
                )));
            }
        })
    }

    fn bytes(self) -> u8 {
        let (Self::Unsigned(bytes) | Self::Signed(bytes) | Self::Float(bytes)) = self;
        bytes
    }
}

struct Input<R> {
    file: BufReader<R>,
    position: u64,
    length: u64,
}

impl<R: Read + Seek> Input<R> {
    fn preamble(&mut self) -> Result<(), Problem> {
        let mut start = Vec::new();
        (&mut self.file)
            .take(foreign::SAMPLE_BYTES)
            .read_to_end(&mut start)?;
        if !start.starts_with(b"GGUF") {
            return Err(foreign::identify(&start));
        }
        self.file.rewind()?;
        self.skip(4)?;
        match self.u32()? {
            2 | 3 => Ok(()),
            version if (1..=3).contains(&version.swap_bytes()) => Err(Problem::BigEndian),
            version => Err(Problem::Version(version)),
        }
    }

    fn value(&mut self) -> Result<Value, Problem> {
        match self.u32()? {
            STRING => {
                let length = self.u64()?;
                let kept = length.min(KEPT_TEXT_BYTES);
                let text = self.characters(kept)?;
                self.skip(length - kept)?;
                Ok(Value::Text(text))
            }
            ARRAY => self.array(),
            kind => Ok(self
                .scalar(Scalar::numbered(kind)?)?
                .map_or(Value::Other, Value::Number)),
        }
    }

    fn array(&mut self) -> Result<Value, Problem> {
        let kind = self.u32()?;
        let length = self.count("the length of a list", MAX_HEADER_BYTES / 8)?;
        if kind == STRING {
            for _ in 0..length {
                let bytes = self.u64()?;
                self.skip(bytes)?;
            }
            return Ok(Value::Other);
        }
        let kind = Scalar::numbered(kind)?;
        if length > MAX_BLOCKS as u64 {
            self.skip(length * u64::from(kind.bytes()))?;
            return Ok(Value::Other);
        }
        let items = (0..length)
            .map(|_| self.scalar(kind))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(items
            .into_iter()
            .collect::<Option<_>>()
            .map_or(Value::Other, Value::Numbers))
    }

    /// Reads a number, and returns `None` if it is a float or negative.
    fn scalar(&mut self, kind: Scalar) -> Result<Option<u64>, Problem> {
        let number = self.unsigned(kind.bytes())?;
        Ok(match kind {
            Scalar::Unsigned(_) => Some(number),
            Scalar::Signed(bytes) => (number >> (8 * bytes - 1) == 0).then_some(number),
            Scalar::Float(_) => None,
        })
    }

    fn tensor(&mut self) -> Result<Tensor, Problem> {
        let name = self.text("the length of a tensor's name", MAX_TENSOR_NAME_BYTES)?;
        let mut dimensions = [1; 4];
        let rank = at_most("the rank of a tensor", self.u32()?.into(), 4)?;
        for (_, dimension) in (0..rank).zip(&mut dimensions) {
            *dimension = self.u64()?;
        }
        let elements = dimensions.into_iter().fold(1, u64::saturating_mul);
        at_most(
            "the number of elements in a tensor",
            elements,
            MAX_DATA_BYTES,
        )?;
        let number = self.u32()?;
        let Some(encoding) = Encoding::numbered(number) else {
            return Err(Problem::UnknownType {
                tensor: name,
                number,
            });
        };
        if !dimensions[0].is_multiple_of(encoding.block_elements) {
            return Err(Problem::Damaged(format!(
                "the rows of tensor {name} are not whole blocks"
            )));
        }
        Ok(Tensor {
            name,
            dimensions,
            encoding,
            elements,
            bytes: encoding.bytes(elements),
        })
    }

    fn text(&mut self, what: &'static str, limit: u64) -> Result<String, Problem> {
        let length = self.count(what, limit)?;
        self.characters(length)
    }

    fn characters(&mut self, length: u64) -> Result<String, Problem> {
        self.advance(length)?;
        let mut bytes = Vec::new();
        (&mut self.file).take(length).read_to_end(&mut bytes)?;
        Ok(printable(&String::from_utf8_lossy(&bytes)))
    }

    fn count(&mut self, what: &'static str, limit: u64) -> Result<u64, Problem> {
        at_most(what, self.u64()?, limit)
    }

    fn u32(&mut self) -> Result<u32, Problem> {
        let number = self.unsigned(4)?;
        Ok(u32::try_from(number).expect("four bytes fit in a u32"))
    }

    fn u64(&mut self) -> Result<u64, Problem> {
        self.unsigned(8)
    }

    /// Reads a little-endian number of up to eight bytes.
    fn unsigned(&mut self, length: u8) -> Result<u64, Problem> {
        self.advance(length.into())?;
        let mut bytes = [0; 8];
        self.file.read_exact(&mut bytes[..length.into()])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, bytes: u64) -> Result<(), Problem> {
        self.advance(bytes)?;
        Ok(self.file.seek_relative(bytes.cast_signed())?)
    }

    fn advance(&mut self, bytes: u64) -> Result<(), Problem> {
        let end = self.position.saturating_add(bytes);
        self.position = at_most("the size of the header", end, MAX_HEADER_BYTES)?;
        if end > self.length {
            return Err(Problem::TruncatedHeader {
                length: self.length,
            });
        }
        Ok(())
    }
}
