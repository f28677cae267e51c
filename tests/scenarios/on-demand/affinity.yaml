# OVN forgets a client's backend with the rows, so those stay until the affinity has run out.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: A Service with affinity is warmed
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}], sessionAffinity: ClientIP}
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
    miss: [10.96.0.10]
  - name: It becomes idle
    evict: []
  - name: A round later it still has its rows
    evict: []
