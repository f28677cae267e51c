# The announcer is a living node that the pool selects. When it dies, its first standby takes over.
settings: {services: labelled}
cluster: {nodes: 3}
steps:
  - name: The pool leaves out n1
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec:
          ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}]
          nodeSelector:
            matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [n1]}]
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
  - name: n2 dies
    dead: [n2]
    explain: [default/web]
  - name: n2 is back
    dead: []
