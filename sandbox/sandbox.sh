#!/usr/bin/env bash
# sandbox.sh up | down | CONTAINER [COMMAND...]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/env.sh
source sandbox/cluster.sh

project=ovn-nb-agent
compose() {
  if docker compose version &>/dev/null; then docker compose -p $project "$@"; else docker-compose -p $project "$@"; fi
}
container() { docker ps -aq -f "label=com.docker.compose.project=$project" -f "label=com.docker.compose.service=$1"; }
is_ready() { docker exec "$(container "$1")" curl -sf 127.0.0.1:9480/readyz; }

up() {
  local built=${CARGO_TARGET_DIR:-target}/debug name
  sandbox/image.sh
  compose down --volumes &>/dev/null
  mkdir -p target/sandbox
  cp -fL "$built/ovn-nb-agent" "$built/examples/peer" "$(command -v kube-apiserver)" \
    "$(command -v kube-controller-manager)" "$(command -v kubectl)" target/sandbox/
  compose up -d --no-build
  for name in agent agent2 n1 n2 n3; do
    wait_for "$name" is_ready "$name" || { compose logs --tail 8; exit 1; }
  done
}

case ${1:?usage: sandbox.sh up | down | CONTAINER [COMMAND...]} in
  up) up ;;
  down) compose down --volumes ;;
  *)
    flags=(-i)
    [[ ! -t 0 ]] || flags+=(-t)
    (($# > 1)) || set -- "$1" bash
    docker exec "${flags[@]}" "$(container "$1")" "${@:2}"
    ;;
esac
