# A host drops a packet of its own that its switch sends back, so it reaches its own endpoint directly.
steps:
  - name: The endpoint is n1 itself
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], internalTrafficPolicy: Local}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [172.18.0.1], nodeName: n1}
