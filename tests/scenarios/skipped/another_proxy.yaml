# A Service that is labelled for another proxy is left alone.
steps:
  - name: It is another proxy's
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: other}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
  - name: The label names the agent
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: ovn-nb-agent}}
  - name: The label names the other proxy again
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: other}}
