//! BGP communities, and the `Community` resource that names them.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;

use super::resource::Spec;
use crate::kube::object::{self, Invalid};
use crate::util::Text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum Community {
    Standard([u16; 2]),
    Large([u32; 3]),
}

impl TryFrom<String> for Community {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        fn numbers<T: FromStr, const N: usize>(text: &str) -> Option<[T; N]> {
            let parsed: Option<Vec<T>> = text.split(':').map(|part| part.parse().ok()).collect();
            parsed?.try_into().ok()
        }
        let community = match text.strip_prefix("large:") {
            Some(rest) => numbers(rest).map(Self::Large),
            None => numbers(&text).map(Self::Standard),
        };
        community.ok_or_else(|| format!("{text:?} is no community like 64512:1 or large:1:2:3"))
    }
}

impl fmt::Display for Community {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Standard(numbers) => write!(f, "{}", numbers.iter().format(":")),
            Self::Large(numbers) => write!(f, "large:{}", numbers.iter().format(":")),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct CommunityAliases {
    pub communities: Vec<Alias>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Alias {
    pub name: Text,
    pub value: Community,
}

impl Spec for CommunityAliases {
    const KIND: &'static str = "Community";
    const PLURAL: &'static str = "communities";
    const FOLLOWED: &'static str = "communities";

    fn parse(spec: Value) -> Result<Self, Invalid> {
        object::spec(spec)
    }
}
