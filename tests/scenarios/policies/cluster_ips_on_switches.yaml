# With this setting a Service that has only cluster IPs is on no router, and hosts reach it through their
# switch.
settings: {clusterIpsOnSwitches: true}
steps:
  - name: Its endpoint is a pod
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
  - name: Its endpoint is no pod
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [192.0.2.50]}
