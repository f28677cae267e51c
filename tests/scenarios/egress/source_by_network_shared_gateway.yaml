# In shared gateway mode a pod's traffic never meets its host's routes, so sourceIPBy Network gets a warning.
settings: {services: labelled, egress: true, egressNetworks: ["blue=100"]}
steps:
  - name: It asks in vain
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
      - kind: EgressService
        metadata: {name: web}
        spec: {sourceIPBy: Network, network: blue}
    explain: [default/web]
