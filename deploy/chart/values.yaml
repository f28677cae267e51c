# Build the image from deploy/Dockerfile, and push it where the nodes can pull it.
image:
  repository: ovn-nb-agent
  # The chart's own version, if empty.
  tag: ""
  pullPolicy: ""
imagePullSecrets: []

# Any setting, by its flag's name in camelCase, such as allowedExternalIps: [192.0.2.0/24].
# "ovn-nb-agent run --help" lists them. They win over the values below, and every part and command
# reads them from the ConfigMap ovn-nb-agent.
config: {}

# "labelled" beside ovnkube, "all" without it.
services: labelled

# New Services are handed over in the namespaces with these labels, such as proxy=ovn-nb-agent.
handOverNamespaces: ""

# Where the pods reach the API server, if not at its cluster IP. With "services: all" that is not
# served until the agent runs, so set this.
apiServer:
  host: ""
  port: 6443

egress:
  enabled: false
  # The networks that tenants may name, such as [blue=100].
  networks: []

# Serves MetalLB's pools, advertisements and BGP peers, once its controller is gone.
metallb:
  enabled: false
  namespace: metallb-system
  # As MetalLB's own loadBalancerClass.
  class: ""
  # The namespace that frr-k8s runs in. MetalLB's chart puts it into its own.
  frrK8sNamespace: frr-k8s-system
  # Whether the agent may write Secrets there, which a BGPPeer's passwordSecret needs. "auto" allows it
  # if Helm finds that namespace, and so never in helm template.
  copyPasswords: auto

# Nodes notice a dead node among themselves. They need UDP and TCP port 9484 of each other.
liveness:
  enabled: true
  # A Secret with the entry "key". If empty, a key is made, and kept through upgrades.
  existingSecret: ""

# More flags for all parts, such as --log-level=debug. Those that are settings count as config too.
extraArgs: []

# The service accounts of the pods that get a central NB's sidecar, such as [{namespace: a, name: b}].
# Null means ovnkube-master for a release in the namespace ovn-kubernetes, and none for any other.
sidecarAccounts: null

cluster:
  replicas: 2
  port: 9482
  extraArgs: []
  nodeSelector: {}
  # If empty, the control plane's taint is tolerated.
  tolerations: []
  resources: {requests: {cpu: 20m, memory: 64Mi}}

node:
  port: 9483
  # The host's folder with the sockets of Open vSwitch and NB. The pod has it as /var/run/openvswitch.
  socketFolder: /var/run/openvswitch
  # The host's folder with NB's socket, if that is another. The pod has it as /var/run/ovn, for node.nb to name.
  nbSocketFolder: ""
  # The host's folder in which a node keeps what it needs to restart without the API server.
  stateDir: /var/lib/ovn-nb-agent
  # With interconnect, each node's NB. In a cluster with a central NB it is not used.
  nb: unix:/var/run/openvswitch/ovnnb_db.sock
  extraArgs: []
  # Every Linux node must run a node agent before a Service is handed over.
  nodeSelector: {}
  affinity: {}
  # If empty, every taint is tolerated.
  tolerations: []
  resources: {requests: {cpu: 20m, memory: 96Mi}}

uninstall:
  # Whether to render the pre-delete Job. "auto" leaves it out of helm template, since kubectl apply
  # would run it at once. Set true for a tool that follows Helm's hooks, such as Argo CD 3.3.
  hook: auto
  # Such as --force, --rate=50, or --nb=REMOTE for a central NB.
  extraArgs: []

# These two need the Prometheus operator's CRDs.
alerts:
  enabled: false
podMonitor:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
