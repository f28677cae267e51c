//! Parsers for the values of flags.

use std::time::Duration;

use ipnet::IpNet;
use itertools::Itertools;
use k8s_openapi::jiff::SignedDuration;

/// A CIDR, which may end in ovnkube's length for each node's share.
pub fn subnet(text: &str) -> Result<IpNet, &'static str> {
    let cidr = text.split('/').take(2).join("/");
    crate::base::net::parse_cidr(&cidr)
        .map(|subnet| subnet.trunc())
        .ok_or("write a CIDR, such as 10.244.0.0/16")
}

/// A time of up to a day, such as `250ms` or `1m30s`. A bare number is in seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse::<SignedDuration>().or_else(|_| format!("{text}s").parse()).ok();
    let time = parsed
        .and_then(|time| Duration::try_from(time).ok())
        .filter(|time| time.as_secs() <= 86_400);
    time.ok_or("write a time of up to a day, such as 250ms or 5s")
}

pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    duration(text)
        .and_then(|time| if time.is_zero() { Err("it must be more than zero") } else { Ok(time) })
}

pub fn network(text: &str) -> Result<(String, u32), &'static str> {
    let (name, table) = text.split_once('=').unwrap_or((text, text));
    table
        .parse()
        .ok()
        .filter(|&table| table > 0)
        .map(|table| (name.into(), table))
        .ok_or("write NAME=NUMBER, or a table's number")
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    interface(text)
}

pub fn interface(text: &str) -> Result<String, &'static str> {
    let name = crate::base::is_name(text).then(|| text.into());
    name.ok_or("write only letters, digits, '-', '_' and '.'")
}
