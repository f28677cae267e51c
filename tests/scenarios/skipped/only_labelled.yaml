# Beside ovnkube, the agent serves only what is handed over. After a hand-back its rows and rules stay until
# ovnkube has its own, which never happens here.
settings: {services: labelled}
steps:
  - name: The Service is ovnkube's
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {type: NodePort, clusterIP: 10.96.0.10, ports: [{port: 80, nodePort: 30080}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
    explain: [default/web]
  - name: It is handed over
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: ovn-nb-agent}}
  - name: It is handed back
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: null}}
  - name: Its rows still follow its endpoints
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1}
        endpoints:
          - {addresses: [10.244.2.3], nodeName: n2}
