# The agent announces an address from the host that ovnkube has elected for its own egress service.
settings: {services: labelled, metallb: true, egress: true, egressBesideOvnkube: true}
cluster: {nodes: 3}
steps:
  - name: ovnkube has elected n3
    apply:
      - kind: IPAddressPool
        metadata: {namespace: metallb-system, name: lan}
        spec: {addresses: [172.18.1.1-172.18.1.9]}
      - kind: L2Advertisement
        metadata: {namespace: metallb-system, name: all}
        spec: {}
      - kind: BGPPeer
        metadata: {namespace: metallb-system, name: router}
        spec: {myASN: 64512, peerASN: 64500, peerAddress: 172.18.0.254}
      - kind: BGPAdvertisement
        metadata: {namespace: metallb-system, name: all}
        spec: {}
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
      - kind: EgressService
        metadata: {name: web}
        status: {host: n3}
  - name: It elects n2 instead
    apply:
      - kind: EgressService
        metadata: {name: web}
        status: {host: n2}
    explain: [default/web]
