//! Varlink calls, from bytes to values.

use barswap_protocol::{Fault, FaultKind, INTERFACE, INTERFACE_DESCRIPTION};
use serde::Deserialize;
use serde::de::{DeserializeOwned, Error};
use serde_json::value::RawValue;
use serde_json::{Value, json};

const SERVICE: &str = "org.varlink.service";
const SERVICE_DESCRIPTION: &str = include_str!("org.varlink.service.varlink");

#[derive(Deserialize)]
#[serde(expecting = "an object with a method")]
pub struct Call<'a> {
    method: String,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    /// The caller wants no reply.
    #[serde(default)]
    pub oneway: bool,
    /// The caller takes replies that are not the last.
    #[serde(default)]
    pub more: bool,
}

impl<'a> Call<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Fault> {
        let check = |call: Self| match call.parameters {
            Some(text) if !text.get().starts_with('{') => {
                Err(Error::custom("parameters is not an object"))
            }
            _ => Ok(call),
        };
        serde_json::from_slice(message)
            .and_then(check)
            .map_err(|error| {
                FaultKind::InvalidRequest.saying(format!(
                    "malformed message: {error}. A call is a JSON object such as \
                 {{\"method\":\"{INTERFACE}.Status\"}}, and then a NUL byte"
                ))
            })
    }

    /// Returns the method's name, if it is one of barswap's own interface.
    pub fn name(&self) -> Option<&str> {
        self.method.strip_prefix(INTERFACE)?.strip_prefix('.')
    }

    /// Answers a call that barswap's own interface does not have.
    pub fn introspect(&self) -> Result<Value, Fault> {
        #[derive(Deserialize)]
        struct Describe {
            interface: String,
        }
        match self.method.rsplit_once('.').unwrap_or((INTERFACE, "")) {
            (SERVICE, "GetInfo") => Ok(json!({
                "vendor": "barswap",
                "product": "barswapd",
                "version": env!("CARGO_PKG_VERSION"),
                "url": "",
                "interfaces": [SERVICE, INTERFACE],
            })),
            (SERVICE, "GetInterfaceDescription") => {
                match self.parameters::<Describe>()?.interface.as_str() {
                    SERVICE => Ok(json!({ "description": SERVICE_DESCRIPTION })),
                    INTERFACE => Ok(json!({ "description": INTERFACE_DESCRIPTION })),
                    other => Err(no_such_interface(other)),
                }
            }
            (INTERFACE | SERVICE, _) => {
                let method = self.method.as_str();
                let message = format!(
                    "there is no method {method:?}; {SERVICE}.GetInterfaceDescription lists them"
                );
                Err(Fault::standard("MethodNotFound", message).with("method", method))
            }
            (interface, _) => Err(no_such_interface(interface)),
        }
    }

    pub fn parameters<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        let text = self.parameters.map_or("{}", RawValue::get);
        // The second way is the slower, but names the parameter that is at fault.
        let traced = |_| {
            serde_path_to_error::deserialize(
                serde_json::from_str::<Value>(text).unwrap_or_default(),
            )
        };
        serde_json::from_str(text).or_else(traced).map_err(|error| {
            Fault::standard(
                "InvalidParameter",
                format!("bad parameters for {}: {error}", self.method),
            )
            .with("parameter", error.path().to_string())
        })
    }
}

fn no_such_interface(name: &str) -> Fault {
    let message = format!("there is no interface {name:?}; this service has {INTERFACE}");
    Fault::standard("InterfaceNotFound", message).with("interface", name)
}
