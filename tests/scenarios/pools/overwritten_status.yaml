# The status is written back, six times in a minute at most. Only what the agent granted is announced, even
# while the status stays wrong.
settings: {services: labelled}
steps:
  - name: A Service has an address
    apply:
      - kind: ExternalIPPool
        metadata: {name: lan}
        spec: {ipRanges: [{start: 172.18.1.1, end: 172.18.1.9}], nodeSelector: {}}
      - kind: Service
        metadata: {name: web, annotations: {service.antrea.io/external-ip-pool: lan}}
        spec: {type: LoadBalancer, clusterIP: 10.96.0.10, ports: [{port: 80}]}
  - name: Another controller writes a node's address into its status
    apply: &overwrite
      - kind: Service
        metadata: {name: web}
        status: {loadBalancer: {ingress: [{ip: 172.18.0.1}]}}
  - {name: It does so a second time, apply: *overwrite}
  - {name: It does so a third time, apply: *overwrite}
  - {name: It does so a fourth time, apply: *overwrite}
  - {name: It does so a fifth time, apply: *overwrite}
  - {name: It does so a sixth time, apply: *overwrite}
  - name: The seventh time, the status stays wrong
    apply: *overwrite
    explain: [default/web]
