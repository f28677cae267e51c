//! BGP passwords, which no message may show.

use std::fmt;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::kube::object::{Invalid, Kind, Metadata, raw_object};
use crate::util::{AGENT, Name};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// A password is read through a `Value`, since serde's own errors would quote it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Password(String);

impl TryFrom<Value> for Password {
    type Error = &'static str;

    /// A password becomes one word of FRR's configuration.
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value.as_str() {
            Some(word) if word.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Self(word.into())),
            _ => Err("a password is a string of ASCII with no spaces"),
        }
    }
}

impl Password {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes from `message` the passwords that `object` has anywhere in it.
    pub fn redact(mut message: String, object: &Value) -> String {
        match object {
            Value::Array(items) => items.iter().fold(message, Self::redact),
            Value::Object(fields) => {
                if let Some(password) = object["password"].as_str()
                    && !password.is_empty()
                {
                    let quoted = password.escape_debug().to_string();
                    message = message.replace(&quoted, "[password]");
                    message = message.replace(password, "[password]");
                }
                fields.values().fold(message, Self::redact)
            }
            _ => message,
        }
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("[password]")
    }
}

/// A Secret of the type that MetalLB and frr-k8s take.
#[derive(Debug, Clone, PartialEq)]
pub struct PasswordSecret {
    pub password: Result<Password, &'static str>,
    /// Whether the agent made this Secret, as a copy for frr-k8s.
    pub is_copy: bool,
}

impl PasswordSecret {
    /// The Secret to write as a copy for frr-k8s.
    pub fn object(name: &Name, password: &Password) -> Value {
        json!({
            "apiVersion": "v1", "kind": Self::KIND, "type": "kubernetes.io/basic-auth",
            "metadata": {"namespace": name.namespace, "name": name.name, "labels": {MANAGED_BY: AGENT}},
            "stringData": {"password": password},
        })
    }
}

// Only manifests have `stringData`.
raw_object!(data: Option<Value>, string_data: Option<Value>);

impl Kind for PasswordSecret {
    const KIND: &'static str = "Secret";
    const GROUP: &'static str = "";
    const PLURAL: &'static str = "secrets";
    const FIELDS: Option<&'static str> = Some("type=kubernetes.io/basic-auth");
    type Raw = Raw;

    /// The password is trimmed, because `echo` leaves a newline at the end, which FRR ignores too.
    fn parse(raw: Raw) -> Result<Self, Invalid> {
        let bytes = raw.data.and_then(|data| ByteString::deserialize(&data["password"]).ok());
        let from_data =
            bytes.map(|ByteString(bytes)| Value::from(String::from_utf8_lossy(&bytes).trim()));
        let from_string_data = raw.string_data.and_then(|data| data.get("password").cloned());
        let password = from_string_data.or(from_data);
        Ok(Self {
            password: password.ok_or("it has no password").and_then(Password::try_from),
            is_copy: raw.metadata.label(MANAGED_BY) == Some(AGENT),
        })
    }
}
