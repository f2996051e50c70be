# These need Kubernetes 1.34. A claim narrows a class with selectors.
#
# Any of accel's devices but those of the next class: here, a PGPU is a card on VFIO.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: accel.local}
spec:
  selectors:
    - cel: {expression: device.driver == "accel.local"}
    - cel: {expression: '!has(device.attributes["accel.local"].forContainer)'}
---
# A whole GPU on its own driver, for CUDA.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.accel.local}
spec:
  extendedResourceName: accel.local/gpu  # With the feature gate DRAExtendedResource.
  selectors:
    - cel: {expression: device.driver == "accel.local"}
    - cel: {expression: 'has(device.attributes["accel.local"].forContainer)'}
---
# A MIG slice, for CUDA.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: mig.accel.local}
spec:
  selectors:
    - cel: {expression: device.driver == "accel.local"}
    - cel: {expression: 'device.attributes["accel.local"].resourceClass == "CUSTOM_MIG"'}
