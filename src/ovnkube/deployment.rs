//! Where ovn-kubernetes runs, and what its settings turn on.

use configparser::ini::Ini;
use serde_json::Value;

use crate::util::parse_bool;

/// The namespace that ovn-kubernetes' own chart uses.
pub const DEFAULT_NAMESPACE: &str = "ovn-kubernetes";
/// The namespace that OpenShift's cluster network operator uses.
pub const OPENSHIFT_NAMESPACE: &str = "openshift-ovn-kubernetes";
/// The host's folder with NB's socket on OpenShift.
pub const OPENSHIFT_NB_FOLDER: &str = "/var/run/ovn-ic";
pub const OPENSHIFT_FRR_K8S_NAMESPACE: &str = "openshift-frr-k8s";

/// The ConfigMap with ovn-kubernetes' settings, and the key of its configuration file there.
pub const CONFIG_MAP: &str = "ovnkube-config";
pub const CONFIG_FILE_KEY: &str = "ovnkube.conf";
const FEATURE_SECTION: &str = "ovnkubernetesfeature";

/// One of ovnkube's optional features.
#[derive(Clone, Copy)]
pub struct Feature {
    /// The key in the configuration file, which is also the name of the flag.
    key: &'static str,
    /// The variable from which the start script of ovn-kubernetes' image makes that flag.
    variable: &'static str,
}

pub const EGRESS_SERVICES: Feature =
    Feature { key: "enable-egress-service", variable: "OVN_EGRESSSERVICE_ENABLE" };
/// With this, a node has a network's switch only while one of its pods is on that network.
pub const DYNAMIC_NETWORKS: Feature =
    Feature { key: "enable-dynamic-udn-allocation", variable: "OVN_DYNAMIC_UDN_ALLOCATION" };

impl Feature {
    /// Whether a container turns the feature on, by its environment or by a flag.
    pub fn is_on_in_container(self, container: &Value) -> bool {
        let items = |field: &str| container[field].as_array().into_iter().flatten();
        let has_variable = items("env")
            .any(|variable| variable["name"] == self.variable && variable["value"] == "true");
        let flag = format!("--{}", self.key);
        let turns_on = |argument: &str| matches!(argument.strip_prefix(&flag), Some("" | "=true"));
        has_variable
            || items("args").chain(items("command")).filter_map(Value::as_str).any(turns_on)
    }
}

/// ovnkube's configuration file.
#[derive(Debug, Default)]
pub struct ConfigFile(Ini);

impl ConfigFile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut file = Ini::new();
        file.read(text.into())?;
        Ok(Self(file))
    }

    pub fn turns_on(&self, feature: Feature) -> bool {
        self.value(FEATURE_SECTION, feature.key).and_then(|value| parse_bool(&value)) == Some(true)
    }

    pub fn has_no_overlay(&self) -> bool {
        self.value("default", "transport").is_some_and(|transport| transport == "no-overlay")
    }

    fn value(&self, section: &str, key: &str) -> Option<String> {
        Some(self.0.get(section, key)?.trim_matches('"').into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_feature_is_on_by_the_file_a_flag_or_a_variable() {
        for (text, is_on) in [
            ("[ovnkubernetesfeature]\nenable-egress-service=true\n", true),
            ("[OVNKubernetesFeature]\r\n  enable-egress-service = \"true\" ; CNO\r\n", true),
            ("[ovnkubernetesfeature]\nenable-egress-service=false\n", false),
            ("[ovnkubernetesfeature]\n#enable-egress-service=true\n", false),
            ("[gateway]\nenable-egress-service=true\n", false),
        ] {
            assert_eq!(ConfigFile::parse(text).unwrap().turns_on(EGRESS_SERVICES), is_on, "{text}");
        }
        for (container, is_on) in [
            (json!({"args": ["--enable-egress-service"]}), true),
            (json!({"command": ["ovnkube", "--enable-egress-service=true"]}), true),
            (json!({"args": ["--enable-egress-service=false"]}), false),
            (json!({"env": [{"name": "OVN_EGRESSSERVICE_ENABLE", "value": "true"}]}), true),
            (json!({"env": [{"name": "OVN_EGRESSSERVICE_ENABLE", "value": ""}]}), false),
        ] {
            assert_eq!(EGRESS_SERVICES.is_on_in_container(&container), is_on, "{container}");
        }
    }
}
