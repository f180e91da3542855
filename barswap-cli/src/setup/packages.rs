//! Which of a distribution's packages has NVIDIA's driver for a card.

use barswap_protocol::PciId;

pub struct Driver {
    /// Its version, such as "470.256.02", or "" if it has none.
    pub version: String,
    /// Whether it is the open module, which needs the GSP that cards have from Turing on.
    pub is_open: bool,
}

/// GPUs by the last branch of the driver that has them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    Kepler = 470,
    MaxwellToVolta = 580,
    Later = 9999,
}

/// A distribution, its versions, the package for Kepler, and the one for the rest.
const PACKAGES: [(&str, &[&str], Option<&str>, &str); 4] = [
    (
        "ubuntu",
        &["22.04", "24.04"],
        Some("nvidia-driver-470-server"),
        "nvidia-driver-580-server",
    ),
    ("ubuntu", &["26.04"], None, "nvidia-driver-580-server"),
    (
        "debian",
        &["12"],
        Some("nvidia-tesla-470-driver"),
        "nvidia-driver",
    ),
    ("debian", &["13"], None, "nvidia-driver"),
];
/// The first kernel for which branch 470 does not build as it is packaged.
const TOO_NEW_FOR_470: [u32; 2] = [6, 10];

fn family(id: &PciId) -> Family {
    match id.device {
        0x0fc0..=0x103f | 0x1180..=0x11ff | 0x1280..=0x12bf => Family::Kepler,
        ..0x1e00 => Family::MaxwellToVolta,
        _ => Family::Later,
    }
}

pub fn field<'a>(os_release: &'a str, name: &str) -> &'a str {
    let value = os_release.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap_or_default().trim().trim_matches(['"', '\''])
}

/// Says which driver to install, or returns `None` if the `installed` one suits all of `boards`.
/// `os_release` is the text of /etc/os-release.
pub fn advice(
    boards: &[PciId],
    os_release: &str,
    kernel: &str,
    installed: Option<Driver>,
) -> Option<String> {
    let numbers = |text: &str| -> Vec<u32> {
        text.split(['.', '-'])
            .map_while(|number| number.parse().ok())
            .collect()
    };
    let oldest = boards.iter().map(family).min().unwrap_or(Family::Later);
    let last = oldest as u32;
    let is_too_new = |version: &str| {
        numbers(version)
            .first()
            .is_some_and(|&branch| branch > last)
    };
    let problem = match installed {
        Some(Driver { version, .. }) if is_too_new(&version) => format!(
            "NVIDIA's driver {version} is too new for these cards, whose last branch is {last}"
        ),
        Some(driver) if driver.is_open && oldest != Family::Later => {
            "NVIDIA's open module is installed, and these cards need the closed one, whose \
             package has no \"-open\" in its name"
                .to_owned()
        }
        Some(_) => return None,
        None => "NVIDIA's driver is not installed".to_owned(),
    };
    let [system, version] = ["ID=", "VERSION_ID="].map(|name| field(os_release, name));
    let known = PACKAGES
        .iter()
        .find(|(id, versions, ..)| *id == system && versions.contains(&version));
    let source = if system == "debian" {
        ", with non-free in apt's sources"
    } else {
        ""
    };
    let package = known.map(|&(_, _, kepler, rest)| {
        if oldest == Family::Kepler {
            kepler
        } else {
            Some(rest)
        }
    });
    let mut cure = match (package, oldest) {
        (Some(Some(package)), _) => format!("Run `sudo apt-get install {package}`{source}"),
        (Some(None), _) => {
            "This distribution has no package for these cards; Debian 12 and Ubuntu 24.04 have"
                .to_owned()
        }
        (None, Family::Later) => "Install your distribution's package".to_owned(),
        (None, _) => format!("No package is known for this distribution; look for branch {last}"),
    };
    if oldest == Family::Kepler && numbers(kernel)[..] >= TOO_NEW_FOR_470[..] {
        cure += ". Branch 470 does not build for Linux 6.10 or later without patches, so boot an \
             older kernel";
    }
    Some(format!("{problem}. {cure}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_gets_its_package_or_hears_that_there_is_none() {
        let k80 = "10de:102d";
        let m40 = "10de:17fd";
        let a100 = "10de:20b5";
        for (boards, system, kernel, driver, words) in [
            (
                &[k80][..],
                "ubuntu 24.04",
                "6.8.0-45-generic",
                None,
                Some("install nvidia-driver-470-server`"),
            ),
            (
                &[k80],
                "ubuntu 24.04",
                "6.14.0-2",
                None,
                Some("boot an older kernel"),
            ),
            (
                &[m40],
                "ubuntu 22.04",
                "6.14.0-2",
                None,
                Some("install nvidia-driver-580-server`"),
            ),
            (
                &[m40, k80],
                "debian 12",
                "6.1.0-9",
                Some("535.2"),
                Some("nvidia-tesla-470-driver`, with non-free in apt's sources"),
            ),
            (
                &[m40],
                "debian 13",
                "6.12.1",
                None,
                Some("install nvidia-driver`, with non-free in apt's sources"),
            ),
            (
                &[k80],
                "debian 13",
                "6.1.0",
                None,
                Some("no package for these cards; Debian 12 and Ubuntu 24.04 have"),
            ),
            (
                &[m40],
                "fedora 42",
                "6.14.0",
                Some("590.1"),
                Some("look for branch 580"),
            ),
            (&[k80], "debian 12", "6.1.0", Some("470.256.02"), None),
            (&[a100], "debian 13", "6.12.1", Some("590.1 open"), None),
            (&[m40], "ubuntu 26.04", "7.0.0", Some("580.9"), None),
            (
                &[m40],
                "ubuntu 26.04",
                "7.0.0",
                Some("580.9 open"),
                Some("in its name. Run `sudo apt-get install nvidia-driver-580-server`"),
            ),
        ] {
            let (id, version) = system.split_once(' ').unwrap();
            let os_release = &format!("VERSION_ID=\"{version}\"\r\nID={id}\nID_LIKE=debian\n");
            let boards: Vec<_> = boards.iter().map(|id| id.parse().unwrap()).collect();
            let driver = driver.map(|driver: &str| Driver {
                version: driver.trim_end_matches(" open").to_owned(),
                is_open: driver.ends_with("open"),
            });
            let advice = advice(&boards, os_release, kernel, driver);
            assert_eq!(advice.is_some(), words.is_some(), "{advice:?}");
            assert!(
                advice
                    .as_ref()
                    .zip(words)
                    .is_none_or(|(advice, words)| advice.ends_with(words)),
                "{advice:?}"
            );
        }
    }
}
