# shellcheck shell=bash
# Puts what setup.sh installs on PATH. With arguments, it runs them as a command.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/ovn-nb-agent
export PATH=$PATH${KUBEBUILDER_ASSETS:+:$KUBEBUILDER_ASSETS}:$tools/conda/bin:$tools/bin:$HOME/.cargo/bin:/usr/sbin:/sbin
[[ ${BASH_SOURCE[0]} != "$0" ]] || exec "$@"
