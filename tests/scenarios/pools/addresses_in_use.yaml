# A pool never gives out a node's address, or that of the nodes' gateway.
settings: {services: labelled}
steps:
  - name: The pool has both
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec:
          ipRanges: [{start: 172.18.0.2, end: 172.18.0.2}, {start: 172.18.0.254, end: 172.18.0.255}]
          nodeSelector: {}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
