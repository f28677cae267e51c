# No miss can move a frozen Service, so no trap may stay in the way of its rows or of an external host.
settings: {programming: on-demand}
cluster: {interconnect: true}
steps:
  - name: One Service is warm, and one is cold
    apply:
      - kind: Service
        metadata: {name: web}
        spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: mail}
        spec: {clusterIP: 10.96.0.11, ports: [{port: 25}], externalIPs: [203.0.113.1]}
    miss: [10.96.0.10]
  - name: The warm one becomes idle
    evict: []
  - name: Each gets a malformed slice
    apply:
      - kind: EndpointSlice
        metadata: {name: web, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        endpoints: [{addresses: [nowhere]}]
      - kind: EndpointSlice
        metadata: {name: mail, labels: {kubernetes.io/service-name: mail}}
        addressType: IPv4
        endpoints: [{addresses: [nowhere]}]
    explain: [default/mail]
  - name: The slices go
    delete: [EndpointSlice web, EndpointSlice mail]
