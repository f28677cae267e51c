//! Parsers for the values of flags.

use std::time::Duration;

use ipnet::IpNet;
use itertools::Itertools;
use k8s_openapi::jiff::SignedDuration;

const MAX_SECONDS: u64 = 24 * 60 * 60;

/// A CIDR, which may end in ovnkube's length for each node's share.
pub fn subnet(text: &str) -> Result<IpNet, &'static str> {
    let cidr = text.split('/').take(2).join("/");
    crate::util::net::parse_cidr(&cidr)
        .map(|subnet| subnet.trunc())
        .ok_or("write a CIDR, such as 10.244.0.0/16")
}

/// A time of up to a day, such as `250ms` or `1m30s`. A bare number is in seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const ADVICE: &str = "write a time of up to a day, such as 250ms or 5s";
    let parsed = text.parse::<SignedDuration>().or_else(|_| format!("{text}s").parse());
    let signed = parsed.map_err(|_| ADVICE)?;
    match Duration::try_from(signed) {
        Ok(time) if time.as_secs() <= MAX_SECONDS => Ok(time),
        _ => Err(ADVICE),
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    let time = duration(text)?;
    if time.is_zero() {
        return Err("it must be more than zero");
    }
    Ok(time)
}

/// An egress network with its routing table. A bare number is both the name and the table.
pub fn network(text: &str) -> Result<(String, u32), &'static str> {
    let (name, table) = text.split_once('=').unwrap_or((text, text));
    match table.parse::<u32>() {
        Ok(table) if table > 0 => Ok((name.into(), table)),
        _ => Err("write NAME=NUMBER, or a table's number"),
    }
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    interface(text)
}

pub fn interface(text: &str) -> Result<String, &'static str> {
    if !crate::util::is_name(text) {
        return Err("write only letters, digits, '-', '_' and '.'");
    }
    Ok(text.into())
}
