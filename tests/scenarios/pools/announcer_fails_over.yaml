# The announcer is a living node that the pool selects. When it dies, its first standby takes over.
# That is n6 and not n5, which is in the zone of n2. The announcer does not move back.
settings: {services: labelled}
cluster: {nodes: 6}
steps:
  - name: The pool selects n2, n5 and n6
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec:
          ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}]
          nodeSelector:
            matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [n2, n5, n6]}]
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
  - name: n2 dies
    dead: [n2]
    explain: [default/web]
  - name: n2 is back
    dead: []
