//! `barswap read` and `barswap write`, which copy bytes out of and into a leased window.

use std::fs::File;
use std::io::{self, IsTerminal, Read as _, Write as _};

use anyhow::{Context, Result, bail, ensure};
use barswap_client::Client;
use barswap_protocol::size::Size;
use barswap_protocol::text::{joined, named};
use barswap_protocol::{BUFFER_BYTES, GrantedDie};
use serde_json::json;

use crate::args::{Place, Read, Write};
use crate::output::{Output, named_file};

const DUMP_WIDTH: usize = 16;

pub fn read(client: &mut Client, args: &Read, output: Output) -> Result<()> {
    let Place {
        lease,
        offset: Size(offset),
        ..
    } = args.place;
    let length = args.length.0;
    let window = find_window(client, &args.place)?;
    // The daemon checks each part, but a long copy should stop before its first.
    window.check_bounds(offset, length)?;
    let die = window.index;
    let mut copy_to = |sink: &mut dyn FnMut(u64, &[u8]) -> io::Result<()>| -> Result<()> {
        for done in (0..length).step_by(usize::try_from(BUFFER_BYTES)?) {
            let mut part = vec![0; usize::try_from(BUFFER_BYTES.min(length - done))?];
            client.read(lease, die, offset + done, &mut part)?;
            sink(offset + done, &part)?;
        }
        Ok(())
    };
    let mut result = json!({ "lease": lease, "die": die, "offset": offset, "length": length });
    let mut stdout = io::stdout();
    if let Some(path) = named_file(args.output.as_deref()) {
        let shown = path.display();
        let mut file = File::create(path).with_context(|| format!("cannot create {shown}"))?;
        copy_to(&mut |_, part| file.write_all(part))
            .with_context(|| format!("{shown} is incomplete"))?;
        output.print(&result, || {
            format!("Read {} from die {die} into {shown}.", Size(length))
        })
    } else if output.json {
        let limit = Size(BUFFER_BYTES);
        ensure!(
            length <= limit.0,
            "JSON holds at most {limit}; give --output FILE for more"
        );
        copy_to(&mut |_, part| {
            result["hex"] = hex::encode(part).into();
            Ok(())
        })?;
        output.print(&result, String::new)
    } else {
        let is_terminal = stdout.is_terminal();
        copy_to(&mut |offset, part| {
            if is_terminal {
                stdout.write_all(hex_dump(offset, part).as_bytes())
            } else {
                stdout.write_all(part)
            }
        })?;
        Ok(stdout.flush()?)
    }
}

pub fn write(client: &mut Client, args: &Write, output: Output) -> Result<()> {
    let Place {
        lease,
        offset: Size(offset),
        ..
    } = args.place;
    let window = find_window(client, &args.place)?;
    let die = window.index;
    let mut source: Box<dyn io::Read> = match (&args.hex, named_file(args.file.as_deref())) {
        (Some(bytes), _) => Box::new(&bytes[..]),
        (None, Some(path)) => {
            let file =
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            window.check_bounds(offset, file.metadata()?.len())?;
            Box::new(file)
        }
        (None, None) => Box::new(io::stdin()),
    };
    let mut length = 0;
    loop {
        let mut part = Vec::new();
        let count = (&mut source).take(BUFFER_BYTES).read_to_end(&mut part);
        let count = count.context("cannot read the input")? as u64;
        let mut write = || -> Result<()> {
            window.check_bounds(offset, length + count)?;
            Ok(client.write(lease, die, offset + length, &part)?)
        };
        match write() {
            Err(error) if length > 0 => {
                return Err(error.context(format!("wrote only {length} bytes")));
            }
            written => written?,
        }
        length += count;
        if count < BUFFER_BYTES {
            break;
        }
    }
    let result = json!({ "lease": lease, "die": die, "offset": offset, "length": length });
    output.print(&result, || {
        format!("Wrote {} to die {die} at offset {offset:#x}.", Size(length))
    })
}

fn find_window(client: &mut Client, place: &Place) -> Result<GrantedDie> {
    let id = place.lease;
    let status = client.status()?;
    let lease = status.lease(id)?;
    let held = named("die", lease.dies.iter().map(|window| window.index));
    match (place.die, lease.dies.as_slice()) {
        (None, [only]) => Ok(only.clone()),
        (None, _) => bail!("lease {id} holds {held}; choose one with --die"),
        (Some(die), windows) => (windows.iter().find(|window| window.index == die).cloned())
            .with_context(|| format!("lease {id} holds {held}, not die {die}")),
    }
}

fn hex_dump(offset: u64, bytes: &[u8]) -> String {
    let visible = |&byte: &u8| {
        if (32..127).contains(&byte) {
            char::from(byte)
        } else {
            '.'
        }
    };
    let mut dump = String::new();
    for (at, line) in (offset..).step_by(DUMP_WIDTH).zip(bytes.chunks(DUMP_WIDTH)) {
        let digits = joined(line.iter().map(|byte| format!("{byte:02x}")), " ");
        let characters: String = line.iter().map(visible).collect();
        dump += &format!("{at:09x}  {digits:47}  {characters}\n");
    }
    dump
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_dump_shows_offsets_digits_and_no_control_characters() {
        let dump = super::hex_dump(0x20, b"0123456789abcdef\x1b!");
        let last = format!("000000030  1b 21{}  .!", " ".repeat(42));
        assert_eq!(dump.lines().nth(1), Some(last.as_str()));
    }
}
