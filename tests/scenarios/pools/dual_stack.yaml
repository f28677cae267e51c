# RequireDualStack gets both families or none.
settings: {services: labelled}
steps:
  - name: The pool has only IPv4
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec:
          type: LoadBalancer
          clusterIPs: [10.96.0.10, "fd96::10"]
          ports: [{port: 80}]
          ipFamilyPolicy: RequireDualStack
  - name: It gets an IPv6 range
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec:
          ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}, {cidr: "fc00::100/120"}]
          nodeSelector: {}
