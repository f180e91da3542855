//! How a lease uses its dies, which decides the seats that suit it.

use serde::{Deserialize, Serialize};

/// How a lease's holder reaches its dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Through the big BAR alone, with no driver.
    Raw,
    /// Through the board's driver. A die whose board has none is raw.
    #[default]
    Driver,
    /// Through a VFIO device descriptor.
    Vfio,
}
