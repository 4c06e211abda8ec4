apiVersion: v2
name: a2ad
description: Replicas of the a2ad task server on PostgreSQL, and their workers
version: 0.1.1
appVersion: "0.1.1"
annotations:
  # The stored format that this release writes. Replicas of two formats cannot serve together.
  a2ad/format: "3"
# The first version with a policy/v1 disruption budget.
kubeVersion: ">=1.21.0-0"
