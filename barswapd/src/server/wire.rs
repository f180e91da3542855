//! NUL-terminated messages on a socket that never blocks.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use barswap_memory::send_with_descriptors;
use barswap_protocol::MAX_CALL_BYTES;

pub enum Incoming {
    Message(Vec<u8>),
    /// The message is too long. The rest of it is thrown away as it arrives.
    Oversized,
    /// The peer has sent all that it will, and it stops in mid-message.
    CutShort,
}

pub struct Wire {
    pub stream: UnixStream,
    input: Vec<u8>,
    discarding: bool,
    input_ended: bool,
    output: Vec<u8>,
    /// The descriptors that go with the first byte of `output`.
    descriptors: Vec<OwnedFd>,
}

impl Wire {
    pub fn new(stream: UnixStream) -> Self {
        let input = Vec::new();
        let output = Vec::new();
        let descriptors = Vec::new();
        Self {
            stream,
            input,
            discarding: false,
            input_ended: false,
            output,
            descriptors,
        }
    }

    /// Returns the next message, reading at most once to complete it.
    pub fn receive(&mut self) -> io::Result<Option<Incoming>> {
        if !self.has_message() && !self.input_ended {
            let mut bytes = [0; 512];
            match self.stream.read(&mut bytes) {
                Ok(0) => self.input_ended = true,
                Ok(count) => self.input.extend(&bytes[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        let end = self.input.iter().position(|&byte| byte == 0);
        let length = end.unwrap_or(self.input.len());
        if self.discarding || length as u64 >= MAX_CALL_BYTES {
            self.input.drain(..end.map_or(length, |end| end + 1));
            let already_told = std::mem::replace(&mut self.discarding, end.is_none());
            return Ok((!already_told).then_some(Incoming::Oversized));
        }
        Ok(match end {
            Some(end) => {
                let rest = self.input.split_off(end + 1);
                self.input.truncate(end);
                Some(Incoming::Message(std::mem::replace(&mut self.input, rest)))
            }
            None if self.input_ended && length > 0 => {
                self.input.clear();
                Some(Incoming::CutShort)
            }
            None => None,
        })
    }

    /// Queues a message. The one before it has been sent, if this one has descriptors.
    pub fn queue(&mut self, message: &[u8], descriptors: Vec<OwnedFd>) {
        self.output.extend(message);
        self.output.push(0);
        self.descriptors.extend(descriptors);
    }

    /// Sends as much as the peer has room for.
    pub fn flush(&mut self) -> io::Result<()> {
        while self.is_sending() {
            match send_with_descriptors(&self.stream, &self.output, &self.descriptors) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                sent => drop(self.output.drain(..sent?)),
            }
            self.descriptors.clear();
        }
        Ok(())
    }

    pub fn has_message(&self) -> bool {
        self.input.contains(&0)
    }

    pub fn is_mid_message(&self) -> bool {
        !self.has_message() && (self.discarding || !self.input.is_empty())
    }

    pub fn is_sending(&self) -> bool {
        !self.output.is_empty()
    }

    /// Whether every message that the peer will ever send has been received.
    pub fn is_drained(&self) -> bool {
        self.input_ended && self.input.is_empty()
    }
}
