//! Reads NB with OVN's own tools, and follows groups and templates as OVN would.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use serde_json::{Value, json};

use super::{command, run};

const TABLES: [&str; 14] = [
    "Logical_Router_Port",
    "Logical_Switch",
    "Logical_Router",
    "Load_Balancer",
    "Load_Balancer_Group",
    "Logical_Router_Policy",
    "Logical_Router_Static_Route",
    "Address_Set",
    "Port_Group",
    "ACL",
    "QoS",
    "Meter",
    "Logical_Switch_Port",
    "Chassis_Template_Var",
];

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub table: &'static str,
    pub uuid: String,
    columns: serde_json::Map<String, Value>,
}

impl Row {
    pub fn set(&self, column: &str) -> Vec<String> {
        let atom = |atom: &Value| {
            atom.as_str().or(atom[1].as_str()).map_or_else(|| atom.to_string(), String::from)
        };
        match self.columns.get(column) {
            None => Vec::new(),
            Some(value) => value[1]
                .as_array()
                .map_or_else(|| vec![atom(value)], |atoms| atoms.iter().map(atom).collect()),
        }
    }

    pub fn text(&self, column: &str) -> String {
        self.set(column).join(",")
    }

    pub fn map(&self, column: &str) -> BTreeMap<&str, &str> {
        let pairs =
            self.columns.get(column).and_then(|value| value[1].as_array()).into_iter().flatten();
        pairs.map(|pair| (pair[0].as_str().unwrap(), pair[1].as_str().unwrap())).collect()
    }

    pub fn option(&self, key: &str) -> Option<&str> {
        self.map("options").get(key).copied()
    }

    pub fn owner(&self) -> Option<&str> {
        self.map("external_ids").get("ovn-nb-agent/owner").copied()
    }

    pub fn is_ours(&self) -> bool {
        self.owner().is_some() || self.text("name").starts_with("ovn-nb-agent_")
    }

    fn label(&self) -> String {
        format!("{}{}{}", self.text("name"), self.text("match"), self.text("chassis"))
    }
}

pub struct Rows(HashMap<String, Row>);

impl Rows {
    pub fn read(remote: &str) -> Self {
        Self::parse(
            &run(command("ovsdb-client --timeout 300 query").arg(remote).arg(Self::query()), b"")
                .ok(),
        )
    }

    pub fn query() -> String {
        let selects = TABLES.map(|table| json!({"op": "select", "table": table, "where": []}));
        [json!("OVN_Northbound")].into_iter().chain(selects).collect::<Value>().to_string()
    }

    /// From the reply to that.
    pub fn parse(reply: &str) -> Self {
        let mut rows = HashMap::new();
        for (table, mut result) in
            TABLES.into_iter().zip(serde_json::from_str::<Vec<Value>>(reply).unwrap())
        {
            for row in result.get_mut("rows").and_then(Value::as_array_mut).into_iter().flatten() {
                let mut columns = std::mem::take(row.as_object_mut().unwrap());
                columns.remove("_version");
                let uuid = columns.remove("_uuid").unwrap()[1].as_str().unwrap().to_owned();
                rows.insert(uuid.clone(), Row { table, uuid, columns });
            }
        }
        Self(rows)
    }

    pub fn table(&self, table: &str) -> Vec<&Row> {
        self.0
            .values()
            .filter(|row| row.table == table)
            .sorted_by_cached_key(|row| row.label())
            .collect()
    }

    /// The operations that would make these rows, with the same UUIDs.
    pub fn inserts(&self) -> Vec<Value> {
        let insert = |row: &Row| {
            let is_set = |value: &Value| value[1] != json!([]) && *value != "";
            let columns: serde_json::Map<_, _> =
                row.columns.clone().into_iter().filter(|(_, value)| is_set(value)).collect();
            json!({"op": "insert", "table": row.table, "uuid": row.uuid, "row": columns})
        };
        self.0.values().map(insert).collect()
    }

    pub fn named(&self, name: &str) -> Option<&Row> {
        self.0.values().find(|row| row.columns.get("name").is_some_and(|text| text == name))
    }

    /// The load balancers of a Service in the default namespace.
    pub fn of(&self, service: &str) -> Vec<&Row> {
        let owner = format!("default/{service}");
        self.table("Load_Balancer").into_iter().filter(|row| row.owner() == Some(&owner)).collect()
    }

    /// The names of the rows that refer to each row.
    pub fn parents(&self) -> HashMap<String, Vec<String>> {
        let columns = [
            "load_balancer",
            "load_balancer_group",
            "policies",
            "static_routes",
            "acls",
            "ports",
            "qos_rules",
        ];
        let links = self.0.values().flat_map(|row| {
            columns.map(|c| row.set(c)).concat().into_iter().map(|child| (child, row.label()))
        });
        links.sorted().into_group_map()
    }

    /// The agent's rows and references without UUIDs, so that two databases can be compared.
    pub fn ours(&self) -> Vec<String> {
        let parents = self.parents();
        let describe = |row: &Row| {
            // northd writes `up`, in its own time.
            let written = row.columns.iter().filter(|(column, _)| *column != "up");
            let plain = written.filter(|(_, value)| {
                !value.to_string().contains("\"uuid\"") && value[1] != json!([]) && *value != ""
            });
            let members =
                row.set("ports").iter().map(|port| self.0[port].label()).sorted().join(" ");
            let columns = plain.map(|(column, value)| format!("{column}={value}")).join(" ");
            format!("{} {columns} {members} on {:?}", row.table, parents.get(&row.uuid))
                .replace('"', "")
        };
        let rows = self
            .0
            .values()
            .filter(|row| row.is_ours() && row.text("name") != "ovn-nb-agent_writer");
        rows.map(describe).sorted().collect()
    }

    /// Everyone else's rows, less their references to the agent's.
    pub fn theirs(&self) -> BTreeMap<&str, String> {
        let foreign = |member: &String| self.0.get(member).is_none_or(|row| !row.is_ours());
        let describe = |row: &Row| {
            row.columns
                .keys()
                .map(|c| format!("{c}={:?}", row.set(c).into_iter().filter(foreign).collect_vec()))
                .join(" ")
        };
        self.0
            .values()
            .filter(|row| !row.is_ours())
            .map(|row| (row.uuid.as_str(), describe(row)))
            .collect()
    }

    /// The rows that serve `IP:PORT` or `IP:PORT/udp` on a datapath, each with its backends.
    pub fn serving(&self, datapath: &str, vip: &str) -> Vec<(&Row, String)> {
        let (socket, protocol) = vip.split_once('/').unwrap_or((vip, "tcp"));
        let address = socket.rsplit_once(':').unwrap().0.trim_matches(['[', ']']);
        let Some(datapath) = self.named(datapath) else { return Vec::new() };
        let router = self.named(&format!("GR_{}", datapath.label().trim_start_matches("GR_")));
        let chassis = router.and_then(|router| router.option("chassis"));
        let variables = self
            .0
            .values()
            .find(|row| row.table == "Chassis_Template_Var" && Some(&*row.label()) == chassis);
        let expand = |key: &str| match key.strip_prefix('^').and_then(|rest| rest.split_once(':')) {
            Some((name, port)) => {
                let value = *variables?.map("variables").get(name)?;
                Some(if value.contains(':') {
                    format!("[{value}]:{port}")
                } else {
                    format!("{value}:{port}")
                })
            }
            None => Some(key.to_owned()),
        };
        let holders = datapath
            .set("load_balancer_group")
            .into_iter()
            .map(|group| &self.0[&group])
            .chain([datapath]);
        let rows = holders
            .flat_map(|holder| holder.set("load_balancer"))
            .map(|uuid| &self.0[&uuid])
            .collect_vec();
        let find = |key: &str, any_protocol: bool| {
            let rows = rows.iter().filter(|row| any_protocol || row.text("protocol") == protocol);
            let entries = rows.flat_map(|row| {
                row.map("vips").into_iter().map(move |(vip, backends)| (*row, vip, backends))
            });
            entries
                .filter(|(_, vip, _)| expand(vip).as_deref() == Some(key))
                .map(|(row, _, backends)| (row, backends.to_owned()))
                .collect_vec()
        };
        Some(find(socket, false))
            .filter(|found| !found.is_empty())
            .unwrap_or_else(|| find(address, true))
    }

    /// The backends that a pod on `node` gets: nothing if no row serves it, empty if it is refused.
    pub fn pod(&self, node: &str, vip: &str) -> Option<String> {
        let found = self.serving(node, vip);
        (!found.is_empty()).then(|| found.iter().map(|(_, backends)| backends).join(" AND "))
    }

    /// The same for an outside client.
    pub fn outside(&self, node: &str, vip: &str) -> Option<String> {
        self.pod(&format!("GR_{node}"), vip)
    }

    /// The backends of each frontend of these Services, on every datapath of a user-defined network
    /// where it has any, with whether a router keeps the source.
    pub fn tenants_traffic(&self, node: &str, objects: &[Value]) -> Vec<String> {
        let socket = |ip: &str, port: &Value| {
            std::net::SocketAddr::new(ip.parse().unwrap(), port.as_u64().unwrap() as u16)
                .to_string()
        };
        let mut vips = Vec::new();
        for service in objects.iter().filter(|object| object["kind"] == "Service") {
            let (port, ingress) = (&service["spec"]["ports"][0], super::ingress_ips(service));
            let cluster_ips =
                service["spec"]["clusterIPs"].as_array().unwrap().iter().filter_map(Value::as_str);
            vips.extend(
                cluster_ips.chain(ingress.split_whitespace()).map(|ip| socket(ip, &port["port"])),
            );
            let own = [format!("192.0.2.1{}", &node[1..]), format!("2001:db8::1{}", &node[1..])];
            vips.extend(
                own.iter()
                    .filter(|_| port["nodePort"].is_u64())
                    .map(|ip| socket(ip, &port["nodePort"])),
            );
        }
        let datapaths = [self.table("Logical_Switch"), self.table("Logical_Router")].concat();
        let mut lines = Vec::new();
        for (datapath, vip) in datapaths.iter().map(|row| row.label()).cartesian_product(&vips) {
            for (row, backends) in
                self.serving(&datapath, vip).into_iter().filter(|found| !found.1.is_empty())
            {
                let keeps_source =
                    datapath.starts_with("GR_") && row.option("skip_snat") == Some("true");
                lines.push(format!(
                    "{datapath} {vip} {} {keeps_source}",
                    backends.split(',').sorted().join(",")
                ));
            }
        }
        lines
    }
}
