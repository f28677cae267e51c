apiVersion: v2
name: ovn-nb-agent
description: The cluster role and the node helper of ovn-nb-agent
version: 0.1.0
appVersion: 0.1.0
