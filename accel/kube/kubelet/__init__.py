"""The kubelet's gRPC interfaces."""
