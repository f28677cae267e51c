# An absent ready or serving is true, and an absent terminating is false.
steps:
  - name: Only the endpoint with no conditions is ready
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2, conditions: {ready: false}}
          - {addresses: [10.244.2.4], conditions: {ready: false, terminating: true}}
    explain: [default/web]
  - name: Without it, the terminating one serves
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2, conditions: {ready: false}}
          - {addresses: [10.244.2.4], conditions: {ready: false, terminating: true}}
