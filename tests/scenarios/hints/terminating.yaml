# Hints do not apply to terminating endpoints.
steps:
  - name: No endpoint is ready
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - addresses: [10.244.1.3]
            nodeName: n1
            hints: {forZones: [{name: a}]}
            conditions: {ready: false, serving: true, terminating: true}
          - addresses: [10.244.2.3]
            nodeName: n2
            hints: {forZones: [{name: b}]}
            conditions: {ready: false, serving: true, terminating: true}
