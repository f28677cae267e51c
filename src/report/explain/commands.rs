//! The commands with which a person can confirm an answer.

use crate::base::is_name;
use crate::base::net::Family;
use crate::report::effect::Effects;
use crate::rows::View;
use crate::rows::routes::Route;
use crate::topology::Side;

/// `ovn-trace` does not know a chassis' template variables, so a template row gets no trace.
pub fn confirming(
    view: View,
    effects: &Effects,
    route: &Route,
    node: usize,
    side: Side,
) -> Vec<String> {
    let (name, names, frontend) =
        (&view.topology.nodes[node].name, &view.topology.names, route.served.frontend);
    let Some(socket) = route.sockets_at(view.topology, node).next() else { return Vec::new() };
    let hits = effects.serving(socket, frontend.protocol(), node, side);
    let row = |name: &str, uuid: crate::nbdb::Uuid| {
        if name.split(['/', ':']).all(is_name) { name.to_owned() } else { uuid.to_string() }
    };
    let mut commands: Vec<_> = hits
        .iter()
        .map(|hit| format!("ovn-nbctl get Load_Balancer {} vips", row(&hit.row.name, hit.uuid)))
        .collect();
    if hits.is_empty() || hits.iter().any(|hit| hit.row.options.get("template") == Some("true")) {
        return commands;
    }

    let allowed = route.served.allowed_sources.as_ref().and_then(|all| Some(all.first()?.addr()));
    let example =
        if frontend.family == Family::IPv4 { "203.0.113.99" } else { "2001:db8:ffff::99" };
    let (ip, protocol, source) = (
        frontend.family.version(),
        frontend.protocol().keyword(),
        allowed.map_or(example.into(), |address| address.to_string()),
    );
    let packet = format!(
        "ip{ip}.src=={source} && ip{ip}.dst=={} && ip.ttl==64 && {protocol}.dst=={}",
        socket.ip(),
        socket.port()
    );
    let switch = view.topology.nodes[node].switch.and_then(|uuid| view.cache.switches.get(uuid));
    let trace = match side {
        Side::Switch => format!(
            "{} 'inport==\"{}\" && {packet}'",
            switch.map_or("", |it| &it.name),
            names.management_port.of(name)
        ),
        Side::Router => {
            let router = names.gateway_router.of(name);
            let mac =
                format!("$(ovn-nbctl --bare --columns=mac list Logical_Router_Port rtoe-{router})");
            format!("{router} 'inport==\"rtoe-{router}\" && {packet} && eth.dst=='{mac}")
        }
    };
    commands.push(format!("ovn-trace --ct new --ct new {trace} | grep -E 'backends=|reject'"));
    commands
}
