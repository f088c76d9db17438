driver:
  enabled: true
  version: "580.178.04"
mig:
  strategy: single
devicePlugin:
  config:
    name: slicing
    default: any
