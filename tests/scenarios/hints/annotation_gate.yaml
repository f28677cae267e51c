# With only the gate TopologyAwareHints, a Service must ask for hints by its annotation.
settings: {featureGates: "ServiceTrafficDistribution=false"}
steps:
  - name: It does not ask
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: a}]}}
          - {addresses: [10.244.2.3], nodeName: n2, hints: {forZones: [{name: b}]}}
    explain: [default/web]
  - name: It asks
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.kubernetes.io/topology-mode: Auto}}
  - name: The older annotation wins, in any case of letters
    apply:
      - kind: Service
        metadata: {name: web, annotations: {service.kubernetes.io/topology-aware-hints: Disabled}}
