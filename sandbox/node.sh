# shellcheck shell=bash disable=SC2154 # layout.sh has the names.
# A node: its links, Open vSwitch and OVN, its pods and clients, and the agent's parts.
# NODE is its number. Its network comes from imitation.sh or ovnkube.sh, which each define
# start_network and plug_pod.

# The userspace datapath never completes an offloaded checksum, and drops merged segments.
without_offloads() { # PORT [COMMAND_PREFIX...]
  "${@:2}" ethtool -K "$1" tx off gro off >/dev/null
}

# The nodes' own network is a bridge in the outside container, reached through VXLAN, so that
# Docker's firewall neither sees nor filters its addresses.
wire() { # NAME ID REMOTE
  ip link add "$1" mtu 1500 up type vxlan id "$2" remote "$3" dstport 4789
  without_offloads "$1"
}

# The kernel still sees the packets of a port that the userspace datapath has, and must ignore them.
leave_to_ovs() { # PORT
  sysctl -qw "net.ipv6.conf.$1.disable_ipv6=1"
  [[ $SANDBOX_DATAPATH == kernel ]] || nft -f - <<END
add table netdev sandbox
add chain netdev sandbox port_$1 { type filter hook ingress device "$1" priority 0; policy drop; }
END
}

give_addresses() { # IP_FLAGS PORT IPV4 IPV6 [NEXT_HOP...]
  # shellcheck disable=SC2086 # The flags are several words, or none.
  {
    printf 'link set %s up\n' lo "$2"
    echo "address add $3/24 dev $2"
    echo "address add $4/64 dev $2 nodad"
    (($# == 4)) || printf 'route replace default via %s\n' "${@:5}"
  } | ip $1 -batch -
}

# Starts a part in the background, with its log in /var/log.
start() { # PART
  local command
  mapfile -t command < <("command_of_$1" | tr -s ' \n' '\n')
  setsid "${command[@]}" </dev/null &>>"/var/log/$1.log" &
  echo $! >"/run/$1.pid"
}

stop() { # PART
  local pid
  pid=$(<"/run/$1.pid")
  kill "$pid"
  wait_for "$1 to stop" test ! -e "/proc/$pid/fd/0"
}

stop_if_running() { # PART...
  local part
  for part in "$@"; do
    [[ ! -e /run/$part.pid || ! -e /proc/$(<"/run/$part.pid")/fd/0 ]] || stop "$part"
  done
}

command_of_vswitchd() {
  # The priority that ovs-ctl gives it. With the userspace datapath, every packet waits for this process.
  echo nice -n -10 ovs-vswitchd --pidfile
  [[ $SANDBOX_DATAPATH == kernel ]] || echo --disable-system
}
command_of_controller() { echo ovn-controller --pidfile; }
command_of_northd() { echo ovn-northd --pidfile "--ovnnb-db=$OVN_NB_DB" "--ovnsb-db=$OVN_SB_DB"; }
# With the capabilities that the chart gives it.
command_of_node_agent() {
  echo setpriv --bounding-set -all,+net_admin,+net_raw,+dac_override \
    ovn-nb-agent node --node-name "n$NODE" --listen 0.0.0.0:9480
  echo --nb "$OVN_NB_DB" --only-with-interconnect
  shared_flags
}

# An emulated node can stand still for longer than a dead one goes unnoticed, so it has no key.
shared_flags() {
  [[ $SANDBOX_DATAPATH == kernel ]] || echo --cluster-key-file=/shared/cluster.key
  [[ $SANDBOX_LAYOUT != openshift ]] || openshift_agent_flags
  [[ ! -e /shared/flags ]] || cat /shared/flags
}

command_of_node_lifecycle() {
  echo kube-controller-manager "--kubeconfig=$KUBECONFIG" --leader-elect=false --secure-port=0 --controllers=nodelifecycle
}
command_of_heartbeat() { echo /sandbox/start.sh renew_node_lease; }

# As often as a kubelet does.
renew_node_lease() {
  while true; do
    kubectl apply --request-timeout 5s -f - <<END || true
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: n$NODE, namespace: kube-node-lease}
spec: {renewTime: "$(date -u +%FT%T.%6NZ)"}
END
    sleep 10
  done
}

# shellcheck disable=SC2120 # start.sh gives the arguments.
start_databases() { # [NB_REMOTE SB_REMOTE]
  local db schemas=/usr/share/ovn
  [[ $SANDBOX_NETWORK != ovnkube ]] || schemas=/opt/bin
  mkdir -p /run/ovn /run/openvswitch
  for db in nb sb; do ovsdb-tool create "/run/ovn/$db.db" "$schemas/ovn-$db.ovsschema"; done
  serve_databases "$@"
  ovn-nbctl init
  start northd
}

serve_databases() { # [NB_REMOTE SB_REMOTE]
  serve_database nb "${1:-}"
  serve_database sb "${2:-}"
}

serve_database() { # nb|sb [REMOTE]
  ovsdb-server "/run/ovn/$1.db" "--remote=punix:/run/ovn/ovn$1_db.sock" ${2:+"--remote=$2"} \
    "--unixctl=/run/ovn/ovn$1_db.ctl" "--pidfile=/run/ovn/ovn$1_db.pid" --detach --no-chdir
}

# Stands for a switch on which the nodes' network is VLAN 100. It has to leave the tunnels untagged,
# as ovnkube's flows do.
start_trunk() { # DATAPATH_TYPE
  local port
  ip link add trunk up type veth peer name uplink
  for port in trunk uplink; do without_offloads $port && leave_to_ovs $port && ip link set $port up; done
  ovs-vsctl add-br switch -- set Bridge switch "datapath_type=$1" -- add-port switch wire -- add-port switch trunk
  ovs-ofctl replace-flows switch - <<END
priority=2,in_port=wire,udp,tp_dst=6081,actions=trunk
priority=2,in_port=trunk,vlan_tci=0,udp,tp_dst=6081,actions=wire
priority=1,in_port=wire,actions=mod_vlan_vid:100,trunk
priority=1,in_port=trunk,dl_vlan=100,actions=strip_vlan,wire
END
}

start_open_vswitch() {
  local type=netdev mac=02:00:00:00:00:1$NODE uplink=wire tag=()
  [[ $SANDBOX_DATAPATH != kernel ]] || type=system
  mkdir -p /run/openvswitch
  make_nb_folder
  ovsdb-tool create /run/openvswitch/conf.db /usr/share/openvswitch/vswitch.ovsschema
  ovsdb-server /run/openvswitch/conf.db --remote=punix:/run/openvswitch/db.sock --detach --pidfile
  ovs-vsctl --no-wait init -- set Open_vSwitch . "external_ids:system-id=$(chassis_id "$NODE")" \
    "external_ids:hostname=n$NODE" "external_ids:ovn-remote=$OVN_SB_DB" "external_ids:ovn-bridge-datapath-type=$type"
  start vswitchd
  leave_to_ovs wire
  ip link set wire up
  [[ $SANDBOX_VLAN == off ]] || { start_trunk $type && uplink=uplink tag=(-- set Port "$bridge" tag=100); }
  ovs-vsctl add-br br-int -- set Bridge br-int "datapath_type=$type" fail_mode=secure \
    -- add-br "$bridge" -- set Bridge "$bridge" "datapath_type=$type" "other_config:hwaddr=$mac" \
    -- br-set-external-id "$bridge" bridge-uplink $uplink -- add-port "$bridge" $uplink "${tag[@]}"
  give_addresses "" "$bridge" "192.0.2.1$NODE" "2001:db8::1$NODE" 192.0.2.1 2001:db8::1
}

# On the userspace datapath, the first packet to a tunnel peer whose MAC is unknown would be lost.
teach_tunnel_peers() {
  local peer
  [[ $SANDBOX_DATAPATH != kernel ]] || return 0
  wait_for "Open vSwitch" ovs-appctl tnl/neigh/aging 3600
  for peer in $SANDBOX_NODES; do
    wait_for "the gateway bridge" ovs-appctl tnl/neigh/set "$bridge" "192.0.2.1$peer" "02:00:00:00:00:1$peer"
  done
}

restart_open_vswitch() {
  stop vswitchd
  revive_open_vswitch
}

# ovnkube would write the gateway bridge's flows again by itself.
revive_open_vswitch() {
  start vswitchd
  teach_tunnel_peers
  [[ $SANDBOX_NETWORK == ovnkube ]] || program_bridge
}

start_pod() { # LETTER HOST_NUMBER
  local pod=p$NODE$1 port
  ip netns add "$pod"
  ip -n "$pod" link set lo up
  port=$(plug_pod "$pod" "$2")
  without_offloads eth0 ip netns exec "$pod"
  leave_to_ovs "$port"
  ip netns exec "$pod" nice -n -10 peer serve "$pod" &
}

# viaN is on the nodes' network, and sideN behind the node's second interface. Both send all that
# is not on their link to this node.
start_clients() {
  ip netns add "via$NODE"
  ip link set via netns "via$NODE"
  give_addresses "-n via$NODE" via "192.0.2.2$NODE" "2001:db8::2$NODE" "192.0.2.1$NODE" "2001:db8::1$NODE"
  ip netns add "side$NODE"
  ip link add side type veth peer name eth0 netns "side$NODE"
  without_offloads eth0 ip netns exec "side$NODE"
  give_addresses "" side "198.18.$NODE.1" "2001:db8:$NODE::1"
  give_addresses "-n side$NODE" eth0 "198.18.$NODE.2" "2001:db8:$NODE::2" "198.18.$NODE.1" "2001:db8:$NODE::1"
  ip netns exec "side$NODE" peer serve "side$NODE" &
}

start_node() {
  sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv4.conf.{all,default}.rp_filter=0
  sysctl -qw net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0
  without_offloads wire
  without_offloads via
  start_clients
  start_open_vswitch
  teach_tunnel_peers
  [[ $SANDBOX_NETWORK == central ]] || start_databases
  # ovn-controller 25.03.0 crashes on a southbound database that northd has not filled yet.
  wait_for "northd" ovn-sbctl get SB_Global . options:mac_prefix
  start controller
  wait_for "the cluster's objects" test -e /shared/registered
  if [[ $SANDBOX_NETWORKS == on ]]; then systemd-stand-in & fi
  start_network
  if [[ $SANDBOX_E2E == on ]]; then
    start_e2e_kubelet
  else
    start_pod a 3
    start_pod b 4
  fi
  [[ $SANDBOX_NETWORKS == off ]] || start_network_pods
  if [[ $SANDBOX_KUBELET == on ]]; then start_kubelet; else start node_agent; fi
  exec peer serve "n$NODE"
}
