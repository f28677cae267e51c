//! The commands with which a person can confirm an answer.

use crate::inspect::effect::Effects;
use crate::nbdb::Uuid;
use crate::topology::Side;
use crate::util::is_name;
use crate::util::net::Family;
use crate::writer::rows::View;
use crate::writer::rows::placements::Placement;

const EXAMPLE_CLIENT_V4: &str = "203.0.113.99";
const EXAMPLE_CLIENT_V6: &str = "2001:db8:ffff::99";

/// Names a row in a command. A name that may not be safe to paste into a shell gives way to the UUID.
fn row_argument(name: &str, uuid: Uuid) -> String {
    if name.split(['/', ':']).all(is_name) { name.to_owned() } else { uuid.to_string() }
}

/// The commands that show the rows of a placement on one datapath, and trace a packet through them.
///
/// `ovn-trace` does not know a chassis' template variables, so a template row gets no trace.
pub fn confirming(
    view: View,
    effects: &Effects,
    placement: &Placement,
    node: usize,
    side: Side,
) -> Vec<String> {
    let node_name = &view.topology.nodes[node].name;
    let names = &view.topology.names;
    let frontend = placement.served.frontend;
    let Some(socket) = placement.sockets_at(view.topology, node).next() else { return Vec::new() };
    let hits = effects.serving(socket, frontend.protocol(), node, side);
    let mut commands = Vec::new();
    for hit in &hits {
        let row = row_argument(&hit.row.name, hit.uuid);
        commands.push(format!("ovn-nbctl get Load_Balancer {row} vips"));
    }
    if hits.is_empty() || hits.iter().any(|hit| hit.row.options.get("template") == Some("true")) {
        return commands;
    }

    let allowed = placement.served.allowed_sources.as_ref().and_then(|ranges| ranges.first());
    let source = match allowed {
        Some(range) => range.addr().to_string(),
        None if frontend.family == Family::IPv4 => EXAMPLE_CLIENT_V4.to_owned(),
        None => EXAMPLE_CLIENT_V6.to_owned(),
    };
    let ip = frontend.family.version();
    let (protocol, port) =
        match placement.served.ranges.as_ref().and_then(|ranges| ranges.served.iter().next()) {
            Some(range) => (range.protocol.keyword(), range.first),
            None => (frontend.protocol().keyword(), socket.port()),
        };
    let packet = format!(
        "ip{ip}.src=={source} && ip{ip}.dst=={} && ip.ttl==64 && {protocol}.dst=={port}",
        socket.ip()
    );
    let switch = view.topology.nodes[node].switch.and_then(|uuid| view.cache.switches.get(uuid));
    let trace = match side {
        Side::Switch => format!(
            "{} 'inport==\"{}\" && {packet}'",
            switch.map_or("", |switch| &switch.name),
            names.management_port.for_node(node_name)
        ),
        Side::Router => {
            let router = names.gateway_router.for_node(node_name);
            let mac =
                format!("$(ovn-nbctl --bare --columns=mac list Logical_Router_Port rtoe-{router})");
            format!("{router} 'inport==\"rtoe-{router}\" && {packet} && eth.dst=='{mac}")
        }
    };
    commands.push(format!("ovn-trace --ct new --ct new {trace} | grep -E 'backends=|reject'"));
    commands
}
