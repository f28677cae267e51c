//! BGP passwords, which no message may show.

use std::fmt;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::base::{AGENT, Name};
use crate::k8s::object::{Invalid, Kind, Metadata, raw_object};

const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// It is read through a `Value`, since serde's own errors would quote it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Password(String);

impl TryFrom<Value> for Password {
    type Error = &'static str;

    /// It becomes one word of FRR's configuration.
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let word = value.as_str().filter(|it| it.bytes().all(|byte| byte.is_ascii_graphic()));
        word.map(|it| Self(it.into())).ok_or("a password is a string of ASCII with no spaces")
    }
}

impl Password {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `message` without the passwords that `object` has anywhere in it.
    pub fn redact(message: String, object: &Value) -> String {
        match object {
            Value::Array(items) => items.iter().fold(message, Self::redact),
            Value::Object(fields) => {
                let password = object["password"].as_str().filter(|it| !it.is_empty());
                let quoted = password.map(|it| it.escape_debug().to_string());
                let forms = quoted.as_deref().into_iter().chain(password);
                let message = forms.fold(message, |message, it| message.replace(it, "[password]"));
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
    /// Whether the agent made it, for frr-k8s.
    pub is_copy: bool,
}

impl PasswordSecret {
    /// The object of a copy.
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

    /// `echo` leaves a newline at the end, which FRR ignores too.
    fn parse(raw: Raw) -> Result<Self, Invalid> {
        let decoded = raw.data.and_then(|data| ByteString::deserialize(&data["password"]).ok());
        let decoded = decoded.map(|bytes| String::from_utf8_lossy(&bytes.0).trim().into());
        let password = raw.string_data.and_then(|data| data.get("password").cloned()).or(decoded);
        Ok(Self {
            password: password.ok_or("it has no password").and_then(Password::try_from),
            is_copy: raw.metadata.label(MANAGED_BY) == Some(AGENT),
        })
    }
}
