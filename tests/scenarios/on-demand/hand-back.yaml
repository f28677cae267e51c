# A cold Service that loses the proxy label gets its rows, which serve it until ovnkube does.
settings: {programming: on-demand, services: labelled}
cluster: {interconnect: true}
steps:
  - name: A handed-over Service is cold, and one of ovnkube's has no trap
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: ovn-nb-agent}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints: [{addresses: [10.244.2.3], nodeName: n2}]
      - kind: Service
        metadata: {name: theirs}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 80}]}
  - name: The label is removed by hand
    apply:
      - kind: Service
        metadata: {name: web, labels: {service.kubernetes.io/service-proxy-name: null}}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
