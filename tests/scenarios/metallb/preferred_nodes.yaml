# The announcer is the candidate with the highest sum of weights. MetalLB's hash decides only among equals.
settings: {services: labelled, metallb: true}
cluster: {nodes: 3}
steps:
  - name: Zone b is preferred, and zone c less so
    apply:
      - kind: IPAddressPool
        metadata: {namespace: metallb-system, name: lan}
        spec: {addresses: [172.18.1.1-172.18.1.9]}
      - kind: L2Advertisement
        metadata: {namespace: metallb-system, name: all}
        spec:
          preferredNodeSelectors:
            - {weight: 20, preference: {matchLabels: {topology.kubernetes.io/zone: b}}}
            - {weight: 10, preference: {matchLabels: {topology.kubernetes.io/zone: c}}}
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: The preferred node dies
    dead: [n2]
  - name: It returns
    dead: []
