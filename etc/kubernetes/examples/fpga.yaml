# A pod with an FPGA region that runs gzip, and a CPU core on the same NUMA node. It needs an
# exclusive CPU pool, and: accel profile create gzip resources:FPGA=1,accel:function_name=gzip
# The node's agent needs wiping_bitstreams or allow_unwiped_fpgas; see docs/guides/fpga.md.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gzip}
spec:
  selectors:
    - cel:
        expression: device.driver == "accel.local" && device.attributes["accel.local"].resourceClass == "FPGA"
  config:
    - opaque: {driver: accel.local, parameters: {profile: gzip}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: gzip}
spec:
  devices:
    requests:
      - name: fpga
        exactly: {deviceClassName: gzip}
      - name: core
        exactly:
          deviceClassName: accel.local
          selectors:
            - cel: {expression: 'device.attributes["accel.local"].resourceClass == "CUSTOM_CPU_CORE"'}
    constraints:
      - matchAttribute: accel.local/numaNode
---
apiVersion: v1
kind: Pod
metadata: {name: gzip}
spec:
  resourceClaims:
    - {name: gzip, resourceClaimName: gzip}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, env; sleep 86400]
      resources:
        claims: [{name: gzip}]
