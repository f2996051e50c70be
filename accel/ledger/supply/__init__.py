"""The transactions that offer deployables to Nova, through Placement, and to Kubernetes."""
