apiVersion: v2
name: ovn-nb-agent
description: Services, egress services and LoadBalancer IPs for ovn-kubernetes
version: 0.2.0
appVersion: 0.2.0
