# A claim for two H100s of 80 GB on one NVLink island. With Fabric Manager in shared mode,
# match accel.local/partition2 instead.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: two-gpus}
spec:
  devices:
    requests:
      - name: gpus
        exactly:
          deviceClassName: gpu.accel.local
          count: 2
          selectors:
            - cel:
                expression: >-
                  has(device.attributes["accel.local"].productName) &&
                  device.attributes["accel.local"].productName.contains("H100")
            - cel:
                expression: >-
                  has(device.capacity["accel.local"].memory) &&
                  device.capacity["accel.local"].memory.compareTo(quantity("80Gi")) >= 0
    constraints:
      - matchAttribute: accel.local/nvlinkIsland
