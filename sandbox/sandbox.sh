#!/usr/bin/env bash
# sandbox.sh up | down | PLACE [COMMAND...]
# A place is a container, or a pod or client in one. docs/sandbox.md has the settings.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/env.sh

project=ovn-nb-agent
compose() {
  if docker compose version &>/dev/null; then docker compose -p $project "$@"; else docker-compose -p $project "$@"; fi
}

# The settings and the containers' ids stand in a file, to spare each command a query.
state=target/sandbox/state

refuse() { echo "$1" >&2; exit 2; }

choose_form() {
  export SANDBOX_NETWORK=${SANDBOX_NETWORK:-central} SANDBOX_GATEWAY=${SANDBOX_GATEWAY:-shared}
  export SANDBOX_DATAPATH=${SANDBOX_DATAPATH:-userspace} SANDBOX_NODES=${SANDBOX_NODES:-1 2 3}
  [[ $SANDBOX_NETWORK =~ ^(central|interconnect|ovnkube)$ ]] || refuse "SANDBOX_NETWORK is central, interconnect or ovnkube."
  [[ $SANDBOX_GATEWAY =~ ^(shared|local)$ ]] || refuse "SANDBOX_GATEWAY is shared or local."
  [[ $SANDBOX_DATAPATH =~ ^(userspace|kernel)$ ]] || refuse "SANDBOX_DATAPATH is userspace or kernel."
  if [[ $SANDBOX_NETWORK != central ]]; then
    export SANDBOX_NB=unix:/run/ovn/ovnnb_db.sock SANDBOX_SB=unix:/run/ovn/ovnsb_db.sock SANDBOX_SERVICES=labelled
  fi
  [[ ${SANDBOX_LAYOUT:-upstream} =~ ^(upstream|openshift)$ ]] || refuse "SANDBOX_LAYOUT is upstream or openshift."
  if [[ ${SANDBOX_LAYOUT:-} == openshift ]]; then
    [[ $SANDBOX_NETWORK == ovnkube ]] || refuse "OpenShift's layout needs SANDBOX_NETWORK=ovnkube."
    export SANDBOX_NB=unix:/run/ovn-ic/ovnnb_db.sock
  fi
  if [[ ${SANDBOX_E2E:-} == on ]]; then
    [[ $SANDBOX_NETWORK,$SANDBOX_DATAPATH == ovnkube,userspace ]] ||
      refuse "The e2e suite needs SANDBOX_NETWORK=ovnkube and SANDBOX_DATAPATH=userspace."
    # That image has containerd.
    export SANDBOX_IMAGE=guest
  fi
  [[ ${SANDBOX_KUBELET:-} != on || $SANDBOX_DATAPATH == kernel ]] || refuse "A kubelet needs SANDBOX_DATAPATH=kernel."
  [[ ${SANDBOX_NETWORKS:-} != on || $SANDBOX_NETWORK,$SANDBOX_DATAPATH == ovnkube,kernel ]] ||
    refuse "User-defined networks need SANDBOX_NETWORK=ovnkube and SANDBOX_DATAPATH=kernel."
  if [[ $SANDBOX_DATAPATH == kernel ]]; then
    # An emulated processor is too slow for the usual probes, and in most tests for a third node.
    export SANDBOX_IMAGE=guest SANDBOX_NODES=${SANDBOX_GUESTS:-1 2} SANDBOX_PROBE_INTERVAL=1s SANDBOX_PROBE_TIMEOUT=3s
  fi
}

gather_ovnkube() {
  local binary=${OVNKUBE:?set it to the path of an ovnkube binary, with ovn-k8s-cni-overlay beside it}
  cp -fL "$binary" target/sandbox/ovnkube
  cp -fL "$(dirname "$binary")/ovn-k8s-cni-overlay" "${OVN_SCHEMAS:?set it to a folder with the schemas of OVN}"/ovn-{nb,sb}.ovsschema target/sandbox/
  cp -rL "${OVNKUBE_CRDS:?set it to a folder with the CRDs of ovn-kubernetes}" target/sandbox/crds
  "$binary" --help >target/sandbox/ovnkube.help
}

gather_for_kubelet() {
  local released=${RELEASED:?set it to a folder with the program and the deploy folder of the last release} program images=()
  mkdir target/sandbox/image
  for program in "$released/ovn-nb-agent" target/sandbox/ovn-nb-agent; do
    strip -o target/sandbox/image/ovn-nb-agent "$program"
    images+=("example.com/$("$program" --version | tr ' ' :)")
    sandbox/image.sh product "$PWD/target/sandbox/image" "${images[-1]}"
  done
  docker save -o target/sandbox/images.tar "${images[@]}" ovn-nb-agent-pause
  cp -L "$(command -v kubelet)" "$(command -v kube-scheduler)" target/sandbox/
}

gather_for_e2e() {
  local folder=${E2E:?set it to a folder with the programs e2e.test, ginkgo, agnhost and coredns}
  cp -L "$folder"/{e2e.test,ginkgo,coredns} "$(command -v kubelet)" "$(command -v kube-scheduler)" target/sandbox/
  mkdir target/sandbox/image
  cp -L "$folder/agnhost" target/sandbox/image/
  sandbox/image.sh agnhost "$PWD/target/sandbox/image"
  docker save -o target/sandbox/images.tar ovn-nb-agent-agnhost
}

up() {
  local built=${CARGO_TARGET_DIR:-target}/debug name nodes=()
  choose_form
  source sandbox/cluster.sh
  for name in $SANDBOX_NODES; do nodes+=("n$name"); done
  sandbox/image.sh "${SANDBOX_IMAGE:-sandbox}"
  compose down --volumes &>/dev/null
  rm -rf target/sandbox
  mkdir -p target/sandbox
  cp -fL "${PROGRAM:-$built/ovn-nb-agent}" target/sandbox/ovn-nb-agent
  [[ -z ${RELEASED:-} ]] || cp -rL "$RELEASED" target/sandbox/released
  [[ -z ${METALLB:-} ]] || cp -rL "$METALLB" target/sandbox/metallb
  cp -fL "$built/examples/systemd" target/sandbox/systemd-stand-in
  cp -fL "$built/examples/peer" "$(command -v kube-apiserver)" \
    "$(command -v kube-controller-manager)" "$(command -v kubectl)" target/sandbox/
  [[ $SANDBOX_NETWORK != ovnkube ]] || gather_ovnkube
  [[ ${SANDBOX_KUBELET:-} != on ]] || gather_for_kubelet
  [[ ${SANDBOX_E2E:-} != on ]] || gather_for_e2e
  cp -rL deploy target/sandbox/
  cp -L "$(command -v helm4)" target/sandbox/helm
  compose up -d --no-build outside central etcd apiserver controller-manager agent agent2 "${nodes[@]}"
  {
    docker ps -a -f "label=com.docker.compose.project=$project" --format '{{.Label "com.docker.compose.service"}}={{.ID}}'
    env | grep ^SANDBOX_
  } >$state
  for name in agent agent2 "${nodes[@]}"; do
    wait_for "$name" is_ready "$name" || { compose logs --tail 8; exit 1; }
  done
}

# Prints the words that run a command in a place.
way_to() { # PLACE
  local host=$1
  case $1 in
    [prbg][1-5][ab] | via[1-5] | side[1-5]) host=n${1//[a-z]/} ;;
    far) host=outside ;;
  esac
  grep -s "^$host=" $state | cut -d= -f2 || refuse "The sandbox has no $1; start it with make sandbox."
  [[ $host != n? ]] || ! grep -qx SANDBOX_DATAPATH=kernel $state || printf '%s\n' /sandbox/guest.sh enter
  [[ $host == "$1" ]] || printf '%s\n' ip netns exec "$1"
}

enter() { # PLACE COMMAND...
  local flags=(-i) way
  [[ ! -t 0 ]] || flags+=(-t)
  way=$(way_to "$1")
  # shellcheck disable=SC2086 # It is several words.
  exec docker exec "${flags[@]}" $way "${@:2}"
}

# The agent answers, or else the kubelet.
is_ready() { (enter "$1" sh -c 'curl -sf 127.0.0.1:9480/readyz || curl -sf 127.0.0.1:10248/healthz' </dev/null); }

case ${1:?usage: sandbox.sh up | down | PLACE [COMMAND...]} in
  up) up ;;
  down) compose down --volumes && rm -f $state ;;
  *)
    (($# > 1)) || set -- "$1" bash
    enter "$@"
    ;;
esac
