# With sourceIPBy Network there is no reroute and no SNAT. The routing table must be on the operator's list.
settings: {services: labelled, egress: true, egressNetworks: ["blue=100"]}
cluster: {gateway: local}
steps:
  - name: The network is not listed
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}], selector: {app: web}}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: Pod
        metadata: {name: web-a, labels: {app: web}}
        spec: {nodeName: n2}
        status: {podIPs: [{ip: 10.244.2.3}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
      - kind: EgressService
        metadata: {name: web}
        spec: {sourceIPBy: Network, network: main}
  - name: It is listed
    apply:
      - kind: EgressService
        metadata: {name: web}
        spec: {network: blue}
