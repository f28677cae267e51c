# A Service can keep the endpoints of dead nodes.
steps:
  - name: It opts out
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/eject-dead-nodes: "false"}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: n2 dies
    dead: [n2]
