# Each node has its own ready endpoints, or else its own terminating ones. Hints do not apply.
steps:
  - name: Only n1 has pods, and one is hinted for the zone of n2
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], internalTrafficPolicy: Local}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1, hints: {forZones: [{name: a}]}}
          - {addresses: [10.244.1.4], nodeName: n1, hints: {forZones: [{name: b}]}}
    explain: [default/web]
  - name: Each node has a terminating one
    apply:
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - addresses: [10.244.1.5]
            nodeName: n1
            conditions: {ready: false, serving: true, terminating: true}
          - addresses: [10.244.2.3]
            nodeName: n2
            conditions: {ready: false, serving: true, terminating: true}
