//! Keeps secrets out of what is exported. A private file would not do: systemd and /proc show a
//! command line to every user.

use anyhow::{Result, bail};

const KEY_FILE: &str = "put the key in a file that only the server's user can read, and name it \
                        with --api-key-file";
const NO_DOWNLOAD: &str = "download the file first, and leave that out";

/// llama-server's flags that carry a secret, and what to do instead.
const FLAGS: [(&str, &str); 4] = [
    ("--api-key", KEY_FILE),
    ("--hf-token", NO_DOWNLOAD),
    ("-hft", NO_DOWNLOAD),
    // This flag counts because a server's definition holds the tokens for its environment.
    (
        "--mcp-servers-json",
        "put it in a private file, and name that with --mcp-servers-config",
    ),
];

/// Fails if one of llama-server's flags, or of its variables as NAME=value, holds a secret.
pub fn refuse<'a>(words: impl IntoIterator<Item = &'a String>) -> Result<()> {
    for word in words {
        let name = word.split('=').next().unwrap_or_default();
        let flag = match name
            .strip_prefix("LLAMA_ARG_")
            .or(name.strip_prefix("LLAMA_"))
        {
            Some(rest) => format!("--{}", rest.to_lowercase()),
            None => name.to_owned(),
        };
        // llama.cpp reads an underscore as a hyphen.
        let (what, remedy) = match FLAGS
            .iter()
            .find(|(known, _)| *known == flag.replace('_', "-"))
        {
            Some(&(_, remedy)) => (name, remedy),
            None if has_password(word) => ("a URL with a password", NO_DOWNLOAD),
            None => continue,
        };
        bail!("{what} cannot be exported, since every user could read it; {remedy}");
    }
    Ok(())
}

fn has_password(word: &str) -> bool {
    let authority = word
        .split_once("://")
        .and_then(|(_, rest)| rest.split(['/', ' ']).next());
    authority.is_some_and(|authority| authority.contains('@'))
}
