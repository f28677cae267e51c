# A pool assigns unasked only to the agent's own loadBalancerClass, so that another controller can run beside
# it.
settings: {services: labelled}
steps:
  - name: One Service has that class, and one has none
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan, annotations: {ovn-nb-agent/auto-assign: "true"}}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web}
        spec:
          type: LoadBalancer
          clusterIP: 10.96.0.10
          ports: [{port: 80}]
          loadBalancerClass: ovn-nb-agent
      - kind: Service
        metadata: {name: classless}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.11, ports: [{port: 80}]}
