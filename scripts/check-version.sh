#!/usr/bin/env bash
# check-version.sh TAG
# Fails unless the tag is "v" and the version that Cargo.toml and the chart both have.
set -euo pipefail
cd "$(dirname "$0")/.."
tag=${1:?usage: check-version.sh TAG}
status=0

check() { # FILE KEY
  local version
  version=$(sed -nE "/^$2( =|:) /{s///;s/\"//g;p;q}" "$1")
  if [[ $tag != "v$version" ]]; then
    echo "The tag is $tag, but $2 in $1 is $version." >&2
    status=1
  fi
}

check Cargo.toml version
check deploy/chart/Chart.yaml version
check deploy/chart/Chart.yaml appVersion
exit $status
