# A Service past a limit gains nothing, but loses the backends and the clients that it no longer has.
cluster: {gateway: local}
steps:
  - name: A restricted Local Service is served
    apply:
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          externalTrafficPolicy: Local
          healthCheckNodePort: 31000
          loadBalancerSourceRanges: [0.0.0.0/1, 192.0.0.0/2]
        status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: Hashing for 1,000 frontends freezes it
    apply:
      - kind: Service
        metadata: {name: web, annotations: {ovn-nb-agent/lb-algorithm: maglev}}
        spec:
          externalIPs: [203.0.113.1, 203.0.113.2, 203.0.113.3, 203.0.113.4, 203.0.113.5, 203.0.113.6, 203.0.113.7, 203.0.113.8,
            203.0.113.9, 203.0.113.10, 203.0.113.11, 203.0.113.12, 203.0.113.13, 203.0.113.14, 203.0.113.15, 203.0.113.16,
            203.0.113.17, 203.0.113.18, 203.0.113.19, 203.0.113.20, 203.0.113.21, 203.0.113.22, 203.0.113.23, 203.0.113.24,
            203.0.113.25, 203.0.113.26, 203.0.113.27, 203.0.113.28, 203.0.113.29, 203.0.113.30, 203.0.113.31, 203.0.113.32,
            203.0.113.33, 203.0.113.34, 203.0.113.35, 203.0.113.36, 203.0.113.37, 203.0.113.38, 203.0.113.39, 203.0.113.40,
            203.0.113.41, 203.0.113.42, 203.0.113.43, 203.0.113.44, 203.0.113.45, 203.0.113.46, 203.0.113.47, 203.0.113.48]
          ports: [{port: 80}, {name: p1, port: 1}, {name: p2, port: 2}, {name: p3, port: 3}, {name: p4, port: 4}, {name: p5, port: 5},
            {name: p6, port: 6}, {name: p7, port: 7}, {name: p8, port: 8}, {name: p9, port: 9}, {name: p10, port: 10},
            {name: p11, port: 11}, {name: p12, port: 12}, {name: p13, port: 13}, {name: p14, port: 14}, {name: p15, port: 15},
            {name: p16, port: 16}, {name: p17, port: 17}, {name: p18, port: 18}, {name: p19, port: 19}, {name: p20, port: 20}]
  - name: A pod is replaced
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.1.4], nodeName: n1}
          - {addresses: [10.244.2.3], nodeName: n2}
  - name: A source range is removed
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {loadBalancerSourceRanges: [192.0.0.0/2]}
  - name: The agents restart
    restart: true
