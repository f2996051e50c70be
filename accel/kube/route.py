"""What DRA and the device plugin share."""

from accel.kube.cdi_files import CdiFiles
from accel.kube.checkpoint import Checkpoint
from accel.kube.inventory import NodeInventory
from accel.kube.k8s_client import K8sClient
from accel.kube.settings import Settings


class Route:
    """A way by which units reach pods. Both draw on one stock, and keep one set of leases."""

    def __init__(
        self,
        settings: Settings,
        cluster: K8sClient,
        stock: NodeInventory,
        leases: Checkpoint,
        edits: CdiFiles,
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._stock = stock
        self._leases = leases
        self._edits = edits
