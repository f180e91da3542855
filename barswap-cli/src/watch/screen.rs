//! The terminal, borrowed for the live view and given back as it was.

use std::io::{self, Read, Write};
use std::sync::mpsc::SyncSender;
use std::thread;

use anstream::adapter::strip_str;
use anstream::{AutoStream, ColorChoice};
use anyhow::Result;
use barswap_protocol::text::joined;
use console::Term;
use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigSet, raise};
use nix::sys::termios::{
    LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};

use super::Event;

/// The alternate screen, with no cursor.
const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";

pub struct Screen {
    /// The keyboard's settings, unless standard input is no terminal.
    found: Option<Termios>,
}

impl Screen {
    pub fn open(events: &SyncSender<Event>) -> Result<Self> {
        send_signals(events.clone())?;
        let screen = Self {
            found: tcgetattr(io::stdin()).ok(),
        };
        screen.enter()?;
        if screen.found.is_some() {
            send_keys(events.clone());
        }
        Ok(screen)
    }

    /// Draws the lines that `frame` returns. It is given the columns and the rows.
    pub fn draw(&self, frame: impl FnOnce(usize, usize) -> Vec<String>) -> Result<()> {
        let (rows, columns) = Term::stdout().size();
        let mut lines = frame(columns.into(), rows.into());
        lines.resize(rows.into(), String::new());
        if AutoStream::choice(&io::stdout()) == ColorChoice::Never {
            lines = lines
                .iter()
                .map(|line| strip_str(line).to_string())
                .collect();
        }
        // Each line is cleared first, because clearing after a full line would take its last
        // character.
        let lines = lines.iter().map(|line| format!("{CLEAR_LINE}{line}"));
        show(&format!("{HOME}{}", joined(lines, "\r\n")))
    }

    /// Gives the terminal back and stops. Returns when the shell lets this process go on.
    pub fn suspend(&self) -> Result<()> {
        self.leave()?;
        raise(SIGSTOP)?;
        self.enter()
    }

    fn enter(&self) -> Result<()> {
        if let Some(mut settings) = self.found.clone() {
            settings
                .local_flags
                .remove(LocalFlags::ICANON | LocalFlags::ECHO);
            settings.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
            tcsetattr(io::stdin(), SetArg::TCSANOW, &settings)?;
        }
        show(ENTER)
    }

    fn leave(&self) -> Result<()> {
        if let Some(found) = &self.found {
            tcsetattr(io::stdin(), SetArg::TCSANOW, found)?;
        }
        show(LEAVE)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // This fails only if the terminal has gone.
        let _ = self.leave();
    }
}

fn show(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    Ok(out.flush()?)
}

fn send_signals(events: SyncSender<Event>) -> Result<()> {
    let signals = SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH]);
    signals.thread_block()?;
    let next = move || match signals.wait() {
        Ok(SIGWINCH) => Event::Resize,
        Ok(SIGTSTP) => Event::Suspend,
        _ => Event::Quit,
    };
    thread::spawn(move || while events.send(next()).is_ok() {});
    Ok(())
}

fn send_keys(events: SyncSender<Event>) {
    thread::spawn(move || {
        if io::stdin()
            .lock()
            .bytes()
            .map_while(Result::ok)
            .any(|key| matches!(key, b'q' | b'Q'))
        {
            let _ = events.send(Event::Quit);
        }
    });
}
