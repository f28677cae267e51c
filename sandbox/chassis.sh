# shellcheck shell=bash
# A node of the sandbox, on Open vSwitch's userspace datapath.

# The nodes' own network is a bridge in the outside container, reached through VXLAN, so that
# Docker's firewall neither sees nor filters its addresses.
wire() { # NAME ID REMOTE
  ip link add "$1" mtu 1500 up type vxlan id "$2" remote "$3" dstport 4789
  # The userspace datapath never completes an offloaded checksum, and drops merged segments.
  ethtool -K "$1" tx off gro off >/dev/null
}

# The kernel still sees the packets of a port that the userspace datapath has, and must ignore them.
plug() { # BRIDGE PORT [OVS_VSCTL_ARGUMENT...]
  ip link set "$2" arp off
  sysctl -qw "net.ipv6.conf.$2.disable_ipv6=1" "net.ipv4.conf.$2.forwarding=0"
  ovs-vsctl add-port "$@"
}

give_addresses() { # IP_FLAGS PORT MAC IPV4 IPV6
  # shellcheck disable=SC2086 # The flags are several words, or none.
  ip $1 -batch - <<END
link set $2 address $3 up
address add $4/24 dev $2
address add $5/64 dev $2 nodad
END
}

start_pod() { # N LETTER HOST_NUMBER
  local pod=p$1$2
  ip netns add "$pod"
  ip link add "$pod" mtu 1400 up type veth peer name eth0 mtu 1400 netns "$pod"
  ip netns exec "$pod" ethtool -K eth0 tx off >/dev/null
  give_addresses "-n $pod" eth0 "0a:58:0a:f4:0$1:0$3" "10.244.$1.$3" "fd00:$1::$3"
  ip -n "$pod" link set lo up
  ip -n "$pod" route add default via "10.244.$1.1"
  ip -n "$pod" route add default via "fd00:$1::1"
  plug br-int "$pod" -- set Interface "$pod" "external_ids:iface-id=$pod"
  ip netns exec "$pod" peer serve "$pod" &
}

# As on ovnkube's bridge for a Service that it does not serve, a connection from outside goes to
# the host, and only replies to the gateway router's own connections go to that.
program_bridge() { # N
  local router=patch-breth0_n$1-to-br-int family
  router=$(ovs-vsctl --timeout=120 wait-until Interface "$router" 'ofport>0' -- get Interface "$router" ofport)
  {
    echo "priority=30,in_port=wire,udp,tp_dst=6081,actions=LOCAL"
    echo "priority=30,in_port=LOCAL,udp,tp_dst=6081,actions=wire"
    echo "priority=30,icmp6,icmp_type=135,actions=FLOOD"
    echo "priority=30,icmp6,icmp_type=136,actions=FLOOD"
    for family in ip ipv6; do
      echo "priority=20,in_port=$router,$family,actions=ct(commit,zone=64000,exec(set_field:1->ct_mark)),wire"
      echo "priority=20,in_port=wire,$family,actions=ct(zone=64000,table=1)"
    done
    echo "priority=10,in_port=LOCAL,actions=wire"
    echo "priority=0,actions=FLOOD"
    echo "table=1,priority=10,ct_state=+trk+rpl,ct_mark=1,actions=$router"
    echo "table=1,priority=0,actions=LOCAL"
  } | ovs-ofctl -O OpenFlow15 replace-flows breth0 -
}

start_chassis() { # N
  local mac=02:00:00:00:00:1$1 peer
  mkdir -p /run/openvswitch /run/ovn
  # These settings belong to the container's own network namespace.
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,rw /proc/sys/net
  sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv4.conf.{all,default}.rp_filter=0
  ovsdb-tool create /run/openvswitch/conf.db /usr/share/openvswitch/vswitch.ovsschema
  ovsdb-server /run/openvswitch/conf.db --remote=punix:/run/openvswitch/db.sock --detach --pidfile
  ovs-vsctl --no-wait init -- set Open_vSwitch . "external_ids:system-id=n$1" "external_ids:ovn-remote=$OVN_SB_DB" \
    external_ids:ovn-encap-type=geneve "external_ids:ovn-encap-ip=192.0.2.1$1" \
    external_ids:ovn-bridge-mappings=physnet:breth0 external_ids:ovn-bridge-datapath-type=netdev
  ovs-vswitchd --disable-system --detach --pidfile --log-file=/var/log/vswitchd.log
  ovs-vsctl add-br br-int -- set Bridge br-int datapath_type=netdev fail_mode=secure \
    -- add-br breth0 -- set Bridge breth0 datapath_type=netdev "other_config:hwaddr=$mac" \
    -- add-port br-int ovn-k8s-mp0 -- set Interface ovn-k8s-mp0 type=internal mtu_request=1400 "external_ids:iface-id=k8s-n$1"
  wire wire "1$1" 198.18.0.2
  plug breth0 wire
  give_addresses "" breth0 "$mac" "192.0.2.1$1" "2001:db8::1$1"
  give_addresses "" ovn-k8s-mp0 "0a:58:0a:f4:0$1:02" "10.244.$1.2" "fd00:$1::2"
  ip -batch - <<END
route replace default via 192.0.2.1
route replace default via 2001:db8::1
route add 10.244.0.0/16 via 10.244.$1.1
route add 10.96.0.0/16 via 10.244.$1.1
route add fd00::/16 via fd00:$1::1
route add fd96::/112 via fd00:$1::1
END
  # The first packet to a tunnel peer whose MAC is unknown would be lost.
  ovs-appctl tnl/neigh/aging 3600
  for peer in 1 2 3; do ovs-appctl tnl/neigh/set breth0 "192.0.2.1$peer" "02:00:00:00:00:1$peer"; done
  # ovn-controller 25.03.0 crashes on a southbound database that northd has not filled yet.
  wait_for "northd" ovn-sbctl get SB_Global . options:mac_prefix
  ovn-controller --detach --pidfile --log-file=/var/log/ovn-controller.log
  start_pod "$1" a 3
  start_pod "$1" b 4
  program_bridge "$1"
}
