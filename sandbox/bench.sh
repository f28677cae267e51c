# shellcheck shell=bash
# What the benchmark of one node asks of that node.

compact_databases() {
  local db
  for db in nb sb; do ovs-appctl -t "/run/ovn/ovn${db}_db.ctl" ovsdb-server/compact; done
}

# ovnkube hangs if it is asked to stop soon after its start.
end() { # PART...
  local part pid
  for part in "$@"; do
    pid=$(cat "/run/$part.pid" 2>/dev/null) || continue
    [[ ! -e /proc/$pid/fd/0 ]] || kill -KILL "$pid"
    wait_for "$part to end" test ! -e "/proc/$pid/fd/0"
    rm "/run/$part.pid"
  done
}

stop_proxies() {
  local table
  end node_agent ovnkube
  for table in {inet,netdev}\ ovn_nb_agent {ip,ip6}\ kube-proxy; do nft "add table $table; delete table $table"; done
}

save_topology() {
  stop_proxies
  compact_databases
  mkdir -p /run/topology
  cp /run/ovn/{nb,sb}.db /run/topology
}

# Every daemon starts anew, on the databases that were saved.
restart_ovn() {
  stop_proxies
  end controller northd ovn/ovnnb_db ovn/ovnsb_db
  cp /run/topology/*.db /run/ovn
  serve_databases
  start northd
  restart_open_vswitch
  start controller
  ovn-nbctl --wait=hv sync
}

resume_network() {
  if [[ $SANDBOX_NETWORK == ovnkube ]]; then start_network; else program_bridge; fi
}
