# With both gates off, hints are never followed.
settings: {featureGates: "ServiceTrafficDistribution=false,TopologyAwareHints=false"}
steps:
  - name: It asks in vain
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.kubernetes.io/topology-mode: Auto}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: a}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: b}]}}
    explain: [default/web]
