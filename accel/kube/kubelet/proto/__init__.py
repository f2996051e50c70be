"""The parts of the kubelet's gRPC interfaces that accel uses. `make protos` writes the stubs.

Packages, services, methods and field numbers are sent, so they are the kubelet's. Names of fields
are not sent, and are ours.
"""
