#!/usr/bin/env bash
# image.sh sandbox|guest
# Builds that stage of the Dockerfile, unless it is up to date, on BASE_IMAGE (Debian 13 by default).
# Where that cannot be pulled, debootstrap makes a base.
# image.sh product FOLDER TAG
# Builds the product's image around the program in that folder, and a pause image from it.
# image.sh agnhost FOLDER
# Builds the image of Kubernetes' e2e pods around the agnhost in that folder.
set -euo pipefail
cd "$(dirname "$0")"

base=${BASE_IMAGE:-debian:13-slim}
stage=${1:?usage: image.sh STAGE}
image=ovn-nb-agent-$stage
recipe=$({ echo "$base"; cat Dockerfile; } | sha256sum | cut -c1-16)
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }
present() { docker image inspect "$1" &>/dev/null; }

if ! present "$base" && ! present ovn-nb-agent-base && ! timeout 120 docker pull "$base"; then
  [[ -z ${BASE_IMAGE:-} ]] || exit 1
  echo "Building a base image with debootstrap instead." >&2
  root=$(mktemp -d)
  trap 'as_root rm -rf --one-file-system "$root"' EXIT
  chmod 755 "$root"
  as_root debootstrap --variant=minbase trixie "$root" >/dev/null
  as_root tar -C "$root" --exclude='./var/cache/apt/archives/*.deb' -c . | docker import - ovn-nb-agent-base
fi
present "$base" || base=ovn-nb-agent-base

build() { DOCKER_BUILDKIT=0 docker build --network host "$@"; }
if [[ $stage == product ]]; then
  build -q --build-arg "BASE_IMAGE=$base" --build-arg "BUILD_IMAGE=$base" -f ../deploy/Dockerfile -t "$3" "$2"
  printf '%s\n' "FROM $3" 'ENTRYPOINT ["sleep", "infinity"]' | build -q -t ovn-nb-agent-pause -
elif [[ $stage == agnhost ]]; then
  build -q --build-arg "BASE_IMAGE=$base" -f agnhost.Dockerfile -t "$image" "$2"
elif [[ $(docker image inspect -f '{{.Config.Labels.recipe}}' "$image" 2>/dev/null) != "$recipe" ]]; then
  build --label "recipe=$recipe" --build-arg "BASE_IMAGE=$base" --target "$stage" -t "$image" - <Dockerfile
fi
