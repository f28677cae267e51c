# A frozen Service keeps its ranges only while it asks for them, and still leaves a new sharer its port.
steps:
  - name: A Service with a range
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: tcp/70-90}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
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
  - name: Another Service gets its address too
    apply:
      - kind: Service
        metadata: {name: mail}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 25}]}
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
  - name: It stops asking for the range
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/ports: null}}
