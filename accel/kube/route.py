"""What DRA and the device plugin share."""

from accel.kube.cluster import K8sClient
from accel.kube.edits import CdiFiles
from accel.kube.leases import Checkpoint
from accel.kube.settings import Settings
from accel.kube.stock import NodeInventory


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
