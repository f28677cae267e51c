# With this setting a pool also assigns to Services with no class, and still not to another class.
settings: {services: labelled, claimClassless: true}
steps:
  - name: One Service has no class, and one has another
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan, annotations: {ovn-nb-agent/auto-assign: "true"}}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
      - kind: Service
        metadata: {name: other}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.11
          ports: [{port: 80}]
          loadBalancerClass: example.com/lb
