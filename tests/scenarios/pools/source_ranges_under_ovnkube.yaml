# ovnkube ignores source ranges. So the grant is recorded first, the nodes filter, and only then is the
# address shown.
settings: {services: labelled}
steps:
  - name: A restricted Service that ovnkube serves asks for an address
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          loadBalancerSourceRanges: [128.0.0.0/1]
      - kind: EndpointSlice
        metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
        addressType: IPv4
        ports: [{port: 8080}]
        endpoints:
          - {addresses: [10.244.1.3], nodeName: n1}
