# The sandbox: start it with `make sandbox`. docs/sandbox.md describes it.
version: "2.4"

x-settings: &settings
  SANDBOX_NETWORK: ${SANDBOX_NETWORK:-central}
  SANDBOX_GATEWAY: ${SANDBOX_GATEWAY:-shared}
  SANDBOX_DATAPATH: ${SANDBOX_DATAPATH:-userspace}
  SANDBOX_NODES: ${SANDBOX_NODES:-1 2 3}
  SANDBOX_LAYOUT: ${SANDBOX_LAYOUT:-upstream}
  SANDBOX_E2E: ${SANDBOX_E2E:-off}
  SANDBOX_EGRESS_IP: ${SANDBOX_EGRESS_IP:-off}
  SANDBOX_NETWORKS: ${SANDBOX_NETWORKS:-off}
  SANDBOX_VLAN: ${SANDBOX_VLAN:-off}
  SANDBOX_KUBELET: ${SANDBOX_KUBELET:-off}
  KUBECONFIG: /shared/kubeconfig
  OVN_NB_DB: ${SANDBOX_NB:-tcp:198.18.0.3:6641}
  OVN_SB_DB: ${SANDBOX_SB:-tcp:198.18.0.3:6642}
  OVN_NB_AGENT_SERVICES: ${SANDBOX_SERVICES:-all}
  OVN_NB_AGENT_PROGRAMMING: ${SANDBOX_PROGRAMMING:-all}
  OVN_NB_AGENT_EVICTION_INTERVAL: ${SANDBOX_EVICTION_INTERVAL:-2s}
  OVN_NB_AGENT_EGRESS: "true"
  OVN_NB_AGENT_EGRESS_NETWORKS: blue=100
  OVN_NB_AGENT_EGRESS_PROBE_INTERVAL: ${SANDBOX_PROBE_INTERVAL:-200ms}
  OVN_NB_AGENT_EGRESS_PROBE_TIMEOUT: ${SANDBOX_PROBE_TIMEOUT:-300ms}

x-lab: &lab
  image: ovn-nb-agent-${SANDBOX_IMAGE:-sandbox}
  build:
    context: sandbox
    target: ${SANDBOX_IMAGE:-sandbox}
    args:
      BASE_IMAGE: ${BASE_IMAGE:-debian:13-slim}
  init: true
  stop_grace_period: 1s
  cap_add: [NET_ADMIN]
  sysctls:
    net.ipv6.conf.all.disable_ipv6: 0
    net.ipv6.conf.default.disable_ipv6: 0
    net.ipv6.conf.default.accept_dad: 0
  environment: *settings
  volumes:
    - shared:/shared
    - ./sandbox:/sandbox:ro
    - ./target/sandbox:/opt/bin:ro

# A host makes network namespaces for its pods and clients, and tap devices for its bridges.
x-host: &host
  <<: *lab
  cap_add: [NET_ADMIN, SYS_ADMIN, SYS_NICE]
  devices: [/dev/net/tun]
  security_opt: [apparmor=unconfined]

services:
  outside:
    <<: *host
    command: /sandbox/start.sh outside
    networks: {lab: {ipv4_address: 198.18.0.2}}
  central:
    <<: *lab
    command: /sandbox/start.sh central
    networks: {lab: {ipv4_address: 198.18.0.3}}
  etcd:
    <<: *lab
    command: /sandbox/start.sh etcd
    networks: {lab: {ipv4_address: 198.18.0.4}}
  apiserver:
    <<: *lab
    command: /sandbox/start.sh apiserver
    networks: {lab: {ipv4_address: 198.18.0.5}}
  controller-manager:
    <<: *lab
    command: /sandbox/start.sh controller_manager
    networks: {lab: {ipv4_address: 198.18.0.6}}
  agent:
    <<: *lab
    command: /sandbox/start.sh agent 7
    networks: {lab: {ipv4_address: 198.18.0.7}}
  agent2:
    <<: *lab
    command: /sandbox/start.sh agent 8
    networks: {lab: {ipv4_address: 198.18.0.8}}
  n1:
    <<: *host
    command: /sandbox/start.sh node
    environment: {<<: *settings, NODE: 1}
    networks: {lab: {ipv4_address: 198.18.0.11}}
  n2:
    <<: *host
    command: /sandbox/start.sh node
    environment: {<<: *settings, NODE: 2}
    networks: {lab: {ipv4_address: 198.18.0.12}}
  n3:
    <<: *host
    command: /sandbox/start.sh node
    environment: {<<: *settings, NODE: 3}
    networks: {lab: {ipv4_address: 198.18.0.13}}
  n4:
    <<: *host
    command: /sandbox/start.sh node
    environment: {<<: *settings, NODE: 4}
    networks: {lab: {ipv4_address: 198.18.0.14}}
  n5:
    <<: *host
    command: /sandbox/start.sh node
    environment: {<<: *settings, NODE: 5}
    networks: {lab: {ipv4_address: 198.18.0.15}}

volumes:
  shared:

networks:
  lab:
    internal: true
    driver_opts: {com.docker.network.driver.mtu: 1600}
    ipam:
      config: [{subnet: 198.18.0.0/24}]
