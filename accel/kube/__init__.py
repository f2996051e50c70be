"""accel-kube: a DRA driver and a device plugin that are clients of accel's REST API."""
