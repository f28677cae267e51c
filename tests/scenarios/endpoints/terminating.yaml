# Terminating endpoints serve only while none is ready, and only if they are still serving.
steps:
  - name: One is ready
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
          - addresses: [10.244.2.3]
            nodeName: n2
            conditions: {ready: false, serving: true, terminating: true}
    explain: [default/web]
  - name: Both are terminating
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - addresses: [10.244.1.3]
            nodeName: n1
            conditions: {ready: false, serving: true, terminating: true}
          - addresses: [10.244.2.3]
            nodeName: n2
            conditions: {ready: false, serving: true, terminating: true}
    explain: [default/web]
  - name: The first stops serving
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - addresses: [10.244.1.3]
            nodeName: n1
            conditions: {ready: false, serving: false, terminating: true}
          - addresses: [10.244.2.3]
            nodeName: n2
            conditions: {ready: false, serving: true, terminating: true}
  - name: A new one is ready
    apply:
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.4], nodeName: n1}
