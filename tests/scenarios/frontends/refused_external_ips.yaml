# Tenants write external IPs, so one never covers a cluster IP or a pod, and the operator can narrow them.
settings: {allowedExternalIps: [10.0.0.0/8, 203.0.113.0/24]}
steps:
  - name: Only the last is allowed
    apply:
      - kind: Service
        metadata: {name: dns}
        spec: {clusterIP: 10.96.0.53, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: web}
        spec:
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          externalIPs: [10.96.0.53, 10.244.2.9, 192.0.2.1, 203.0.113.1]
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
