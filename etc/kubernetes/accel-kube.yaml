# accel-kube on every node that has the label accel.local/serve=true. See docs/guides/kubernetes.md.
apiVersion: v1
kind: Namespace
metadata:
  name: accel
  labels:
    pod-security.kubernetes.io/enforce: privileged  # For the hostPath volumes.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: accel-kube, namespace: accel}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: accel-kube}
rules:
  # Its own node's labels, taints and UID.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # Pending pods, and those on its node.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # Claims are listed only to answer a drain.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  # Classes are listed to find the one behind an extended resource.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, create, update, delete]}
  # Which mdevs KubeVirt would remove.
  - {apiGroups: [kubevirt.io], resources: [kubevirts], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: accel-kube}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: accel-kube}
subjects:
  - {kind: ServiceAccount, name: accel-kube, namespace: accel}
---
# RBAC cannot keep a node to its own slices, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: accel-kube}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: accel-kube
      expression: request.userInfo.username == "system:serviceaccount:accel:accel-kube"
  variables:
    - name: spec
      expression: '(request.operation == "DELETE" ? oldObject : object).spec'
    - name: node
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("?")
  validations:
    - expression: variables.spec.driver == "accel.local" && variables.spec.?nodeName.orValue("") == variables.node
      message: accel-kube may write only the slices of accel.local on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: accel-kube}
spec: {policyName: accel-kube, validationActions: [Deny]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: accel-kube, namespace: accel}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: accel-kube}
  template:
    metadata:
      labels: {app.kubernetes.io/name: accel-kube}
    spec:
      serviceAccountName: accel-kube
      priorityClassName: system-node-critical
      nodeSelector: {accel.local/serve: "true"}
      tolerations:
        - operator: Exists
      containers:
        - name: accel-kube
          image: accel-kube  # Built from the Containerfile; name your registry's copy.
          # For KubeVirt, say: [--resource, accel.local/t4-2q=nvidia-231]
          # A namespace is the project of its name, unless it is mapped: [--project, "ci-*=ci"]
          args: []
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: ACCEL_HOST_ROOT, value: /host}
          envFrom:
            - secretRef: {name: accel-kube}  # ACCEL_URL and ACCEL_TOKEN, or the OS_* variables.
          resources:
            requests: {cpu: 20m, memory: 128Mi}
          # The kubelet's folders are root's. The agent, not this pod, touches the hardware.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t}
          # All but the last at their paths on the host: the kubelet and the runtime are told these paths.
          volumeMounts:
            - {name: state, mountPath: /var/lib/kubelet/plugins/accel.local}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            # To find NVIDIA's CDI specification, and to check that the files it names exist.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: state, hostPath: {path: /var/lib/kubelet/plugins/accel.local, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: host, hostPath: {path: /, type: Directory}}
