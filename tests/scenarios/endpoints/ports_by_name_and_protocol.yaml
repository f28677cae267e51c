# A Service's port matches a slice's by name and protocol. Each slice gives its own number, and a port with
# none is skipped.
steps:
  - name: Three slices offer the ports differently
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          clusterIP: 10.96.0.10
          ports: [{name: http, port: 80}, {name: dns, port: 53, protocol: UDP}]
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{name: http, port: 8080}, {name: dns, port: 5353, protocol: UDP}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: EndpointSlice
        metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{name: http, port: 9090}, {name: dns, port: 5353}]
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
      - kind: EndpointSlice
        metadata: {name: web-3, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{name: http}]
        endpoints:
          - {addresses: [10.244.2.4], nodeName: n2}
    explain: [default/web]
