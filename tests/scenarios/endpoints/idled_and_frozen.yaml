# An idled Service that is frozen must not go on dropping the packets for an address that it has given up.
cluster: {nodes: 1}
steps:
  - name: It is idled
    apply:
      - kind: Service
        metadata:
          name: web
          annotations: {idling.alpha.openshift.io/idled-at: "2030-01-01T00:00:00Z"}
        spec: {clusterIP: 10.96.0.10, externalIPs: [198.51.100.1], ports: [{port: 80}]}
  - name: A malformed slice freezes it, and it gives up its external IP
    apply:
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        endpoints: [{addresses: [nonsense]}]
      - kind: Service
        metadata: {name: web}
        spec: {externalIPs: null}
