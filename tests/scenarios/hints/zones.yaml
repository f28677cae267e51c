# Each zone gets the endpoints whose hints name it. A zone that no hint names gets them all.
cluster: {nodes: 3}
steps:
  - name: Hints name zones a and b, and not c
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
