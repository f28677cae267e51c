//! Lays a command's flags and environment over `config.yaml`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, anyhow};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::Value;

use super::declaration::Config;
use super::key::{Key, parser};
use crate::kube::{Client, RequestError, builtin_resource};
use crate::offline::manifest;
use crate::util::AGENT;

const CONFIG_MAP_KEY: &str = "config.yaml";

/// The settings of one `config.yaml`: for each key, the flag that means the same.
#[derive(Debug, Default)]
pub struct ConfigFile {
    pub arguments: BTreeMap<String, String>,
}

impl ConfigFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let file = manifest::read_text(path).and_then(|text| Self::parse(&text));
        file.with_context(|| format!("cannot use --config {}", path.display()))
    }

    /// The text in the chart's ConfigMap, which is empty where the chart is not installed.
    pub async fn fetch(client: &Client, namespace: &str) -> Result<String, RequestError> {
        let config_maps = client.namespaced(namespace, &builtin_resource::<ConfigMap>());
        let Some(config_map) = config_maps.get(AGENT).await? else { return Ok(String::new()) };
        Ok(config_map.data["data"][CONFIG_MAP_KEY].as_str().unwrap_or_default().into())
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let options = serde_saphyr::options! { with_snippet: false };
        let entries: Option<BTreeMap<String, Value>> =
            serde_saphyr::from_str_with_options(text, options).map_err(|error| {
                anyhow!("{}", error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
            })?;
        let keys = Key::all();
        let mut arguments = BTreeMap::new();
        for (name, value) in entries.into_iter().flatten() {
            let key = keys.iter().find(|key| key.name == name);
            let key = key.ok_or_else(|| unknown_key(&name, &keys))?;
            if value.is_null() {
                continue;
            }
            let values = key.values(&value).map_err(|why| anyhow!("{name}: {why}"))?;
            let Some(argument) = key.argument(&values) else { continue };
            if let Err(error) = parser().try_get_matches_from([&argument]) {
                let text = error.to_string();
                let cause = text.trim_start_matches("error: ").split_whitespace();
                return Err(anyhow!("{name}: {}", itertools::join(cause, " ")));
            }
            arguments.insert(name, argument);
        }
        Ok(Self { arguments })
    }

    /// The settings of a command that has no flags.
    #[cfg(test)]
    pub fn alone(&self) -> Config {
        self.under(&parser().get_matches_from([""; 0])).unwrap()
    }

    /// The settings of a command whose flags and environment gave `matches`.
    pub fn under(&self, matches: &ArgMatches) -> anyhow::Result<Config> {
        let merged =
            parser().try_get_matches_from(self.merged_with(matches).arguments.into_values())?;
        Ok(Config::from_arg_matches(&merged)?)
    }

    /// This file, with the settings that a command's flags and environment give in the place of its own.
    pub fn merged_with(&self, matches: &ArgMatches) -> Self {
        let mut arguments = BTreeMap::new();
        for key in Key::all() {
            let id = key.flag.get_id().as_str();
            let is_given =
                matches.value_source(id).is_some_and(|source| source != ValueSource::DefaultValue);
            let argument = if is_given {
                let raw = matches.get_raw(id).into_iter().flatten();
                let values: Vec<_> =
                    raw.map(|value| value.to_string_lossy().into_owned()).collect();
                key.argument(&values)
            } else {
                self.arguments.get(&key.name).cloned()
            };
            if let Some(argument) = argument {
                arguments.insert(key.name, argument);
            }
        }
        Self { arguments }
    }
}

fn unknown_key(name: &str, keys: &[Key]) -> anyhow::Error {
    let nearest = keys.iter().min_by_key(|key| strsim::levenshtein(&key.name, name));
    let nearest = nearest.map_or("", |key| &key.name);
    anyhow!("there is no setting {name:?}; the nearest is {nearest}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_wins_over_the_file_and_the_file_over_the_default() {
        let ranges = "allowedExternalIps: [192.0.2.0/24, 10.0.0.0/8]";
        for (file, flags, flag, expected) in [
            ("", "", "--services", "all"),
            ("# nothing\n", "", "--allowed-external-ips", "any"),
            ("services: labelled", "", "--services", "labelled"),
            ("services: labelled", "--services all", "--services", "all"),
            ("egress: true", "", "--egress", "true"),
            ("egress: true", "--egress=false", "--egress", "false"),
            ("egress: false", "--egress", "--egress", "true"),
            ("egress:", "", "--egress", "false"),
            (ranges, "", "--allowed-external-ips", "10.0.0.0/8,192.0.2.0/24"),
            (ranges, "--allowed-external-ips", "--allowed-external-ips", ""),
            (ranges, "--allowed-external-ips fd00::/8", "--allowed-external-ips", "fd00::/8"),
            ("allowedExternalIps: []", "", "--allowed-external-ips", ""),
            ("clusterSubnets: []", "", "--cluster-subnets", ""),
            ("egressNetworks: [blue=100, 7]", "--egress", "--egress-networks", "7=7,blue=100"),
        ] {
            let matches = parser().get_matches_from(flags.split_whitespace());
            let config = ConfigFile::parse(file).unwrap().under(&matches).unwrap();
            assert_eq!(config.settings().shared_flags()[flag], expected, "{file} under {flags}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (file, expected) in [
            ("egres: true", "the nearest is egress"),
            ("lease-name: a", "the nearest is leaseName"),
            ("services: some", "services: invalid value 'some'"),
            ("leaseName: [a]", "leaseName: give one word"),
            ("joinSubnets: [a]", "write a CIDR"),
            ("egress: true\negress: false", "line 2"),
            ("- egress", "line 1"),
        ] {
            let error = ConfigFile::parse(file).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
