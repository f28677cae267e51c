# A frozen Service keeps its ranges only while it asks for them.
steps:
  - name: A Service with a range
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: tcp/70-90}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
  - name: A malformed slice freezes it
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        ports: [{port: 70000}]
  - name: It stops asking for the range
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: null}}
