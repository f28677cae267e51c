# Build the image from deploy/Dockerfile, and push it where the nodes can pull it.
image: ovn-nb-agent:0.1.0

# "labelled" beside ovnkube, "all" without it. The sidecar must be given the same.
services: labelled

# Where the pods reach the API server, if not at its cluster IP. With "services: all" that is not
# served until the agent runs, so set this.
apiServer:
  host: ""
  port: 6443

egress:
  enabled: false
  # The networks that tenants may name, such as [blue=100].
  networks: []

# More flags for both roles, such as --cluster-subnets=10.244.0.0/16.
extraArgs: []

# The service accounts of the pods that get the nb sidecar.
sidecarAccounts:
  - {namespace: ovn-kubernetes, name: ovnkube-master}
  - {namespace: ovn-kubernetes, name: ovnkube-node}

cluster:
  replicas: 2
  port: 9482
  extraArgs: []
  nodeSelector: {}
  resources: {requests: {cpu: 20m, memory: 64Mi}}

node:
  port: 9483
  extraArgs: []
  resources: {requests: {cpu: 20m, memory: 64Mi}}

# Needs the Prometheus operator's CRDs.
alerts:
  enabled: false
