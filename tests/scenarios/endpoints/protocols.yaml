# Each protocol has a row. Only UDP clients are moved off a backend that is gone.
steps:
  - name: One port number is served in three protocols
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          clusterIP: 10.96.0.10
          ports:
            - {name: tcp, protocol: TCP, port: 80}
            - {name: udp, protocol: UDP, port: 80}
            - {name: sctp, protocol: SCTP, port: 80}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports:
          - {name: tcp, protocol: TCP, port: 8080}
          - {name: udp, protocol: UDP, port: 8080}
          - {name: sctp, protocol: SCTP, port: 8080}
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
