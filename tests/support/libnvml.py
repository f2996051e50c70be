"""A stand-in for NVIDIA's C library, under the real pynvml module and accel's own NVML port."""

import ctypes
import errno

import pynvml

from accel.drivers import privileged
from accel.drivers.nvidia import kernel_log, nodes
from accel.drivers.nvidia.nvml import LibraryNvml
from accel.sim.host import SimulatedHost

INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, TOO_SMALL = 2, 3, 6, 7
RESET_REQUIRED, IN_USE, NO_ROOM = 16, 19, 23
CARD_STEP = 100
"""A card's handle is a multiple of this, and an instance's adds its id."""


def number(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value


def put(reference, value):
    """Store a number or a handle where C would."""
    kind = {4: ctypes.c_uint, 8: ctypes.c_ulonglong}[ctypes.sizeof(reference._obj)]
    ctypes.cast(reference, ctypes.POINTER(kind))[0] = value


def fill(array, count, handles):
    for index, handle in enumerate(handles):
        array[index] = ctypes.cast(handle, array._type_)
    put(count, len(handles))


class Library:
    """libnvidia-ml's entry points, without their `nvml` prefix, on a simulated machine's cards."""

    def __init__(self, host):
        self._simulated = host.nvml
        self.host, self.sessions, self.addresses = host, 0, []
        self.empty = set()
        """The GPU instances that have no compute instance."""
        self.computes, self.made_nodes = {}, []
        self.recovery_action, self.remapped_rows, self.retirement_pending = None, None, None

    def __getattr__(self, name):
        if not name.startswith("nvml"):
            raise AttributeError(name)
        call = getattr(self, name.removeprefix("nvml"))

        def entry_point(*arguments):
            try:
                return call(*arguments) or 0
            except OSError as error:
                return IN_USE if error.errno == errno.EBUSY else NO_ROOM

        return entry_point

    def port(self, handle):
        return self._simulated(self.addresses[number(handle) // CARD_STEP - 1])

    def status(self, handle):
        return self.port(handle).status()

    def profile(self, card, profile):
        return next(each for each in self.port(card).layout().profiles if each.id == profile)

    def instance(self, handle):
        instances = self.port(handle).layout().instances
        return next((each for each in instances if each.id == number(handle) % CARD_STEP), None)

    def InitWithFlags(self, flags):
        self.sessions += 1

    def Shutdown(self):
        self.sessions -= 1

    def DeviceGetHandleByPciBusId_v2(self, address, out):
        address = address.value.decode()
        if self.host.link(f"/sys/bus/pci/devices/{address}/driver") != "nvidia":
            return NOT_FOUND
        if address not in self.addresses:
            self.addresses.append(address)
        return put(out, (self.addresses.index(address) + 1) * CARD_STEP)

    def DeviceGetName(self, card, name, size):
        name.value = self.status(card).name.encode()

    def DeviceGetUUID(self, handle, name, size):
        name.value = (self.instance(handle) or self.status(handle)).uuid.encode()

    def DeviceGetMemoryInfo(self, card, out):
        out._obj.total = (self.status(card).memory_mb or 0) << 20

    def DeviceGetMinorNumber(self, card, out):
        put(out, self.status(card).minor)

    def DeviceGetModuleId(self, card, out):
        put(out, self.status(card).module_id or 0)

    def DeviceGetNvLinkState(self, card, link, out):
        active = len(self.port(card).nvlinks())
        if not active:
            return NOT_SUPPORTED
        # One more link exists, and is down.
        return INVALID_ARGUMENT if link > active else put(out, link < active)

    def DeviceGetNvLinkRemoteDeviceType(self, card, link, out):
        put(out, 2 if self.port(card).nvlinks()[link].to_switch else 0)

    def DeviceGetNvLinkRemotePciInfo_v2(self, card, link, out):
        remote = self.port(card).nvlinks()[link].remote
        out._obj.busId = (f"0000{remote}".upper() if remote else "FFFFFFFF:FF:FF.0").encode()

    def DeviceGetVirtualizationMode(self, card, out):
        put(out, int(self.status(card).in_guest))

    def DeviceGetDisplayActive(self, card, out):
        return NOT_SUPPORTED

    def DeviceGetPersistenceMode(self, card, out):
        put(out, self.status(card).persistent)

    def DeviceSetPersistenceMode(self, card, mode):
        assert mode.value == 1
        self.port(card).enable_persistence()

    def DeviceGetTotalEccErrors(self, card, kind, counter, out):
        put(out, self.status(card).ecc_errors if (kind.value, counter.value) == (1, 0) else 99)

    def DeviceGetRemappedRows(self, card, *outs):
        for out, value in zip(outs, self.remapped_rows or (), strict=False):
            put(out, value)
        return NOT_SUPPORTED if self.remapped_rows is None else 0

    def DeviceGetRetiredPagesPendingStatus(self, card, out):
        return NOT_SUPPORTED if self.retirement_pending is None else put(out, 1)

    def DeviceGetFieldValues(self, card, count, values):
        [field] = values._obj
        known = field.fieldId == 230 and self.recovery_action is not None
        # The value of a field that fails is undefined.
        field.nvmlReturn, field.value.uiVal = (0, self.recovery_action) if known else (3, 1)

    def DeviceGetComputeRunningProcesses_v3(self, card, count, array):
        running = self.status(card).processes
        put(count, running)
        for index in range(running if array else 0):
            array[index].pid = 3000 + index
        return TOO_SMALL if running and array is None else 0

    DeviceGetGraphicsRunningProcesses_v3 = DeviceGetComputeRunningProcesses_v3

    def DeviceGetSupportedVgpus(self, card, count, array):
        self.types = {kind.id: kind for kind in self.status(card).types}
        if not self.types:
            return NOT_SUPPORTED
        put(count, len(self.types))
        if array is None:
            return TOO_SMALL
        array[:] = list(self.types)
        return 0

    def VgpuTypeGetName(self, kind, name, size):
        name.value = self.types[kind].name.encode()

    def VgpuTypeGetFramebufferSize(self, kind, out):
        put(out, self.types[kind].framebuffer_mb << 20)

    def VgpuTypeGetMaxInstances(self, card, kind, out):
        put(out, self.types[kind].limit)

    def VgpuTypeGetNumDisplayHeads(self, kind, out):
        put(out, self.types[kind].heads)

    def VgpuTypeGetGpuInstanceProfileId(self, kind, out):
        profile = self.types[kind].profile
        put(out, 0xFFFFFFFF if profile is None else profile)

    def DeviceGetMigMode(self, card, current, pending):
        status = self.status(card)
        if status.mig is None:
            return NOT_SUPPORTED
        put(current, status.mig)
        return put(pending, status.mig != status.mig_pending)

    def DeviceSetMigMode(self, card, mode, activation):
        self.port(card).set_mig(bool(mode))
        status = self.status(card)
        put(activation, status.mig_pending and (RESET_REQUIRED if status.in_guest else IN_USE))

    def DeviceGetGpuInstanceProfileInfoV(self, card, index, out):
        # From the last index down, which an old pynvml would not reach.
        profiles = dict(zip(range(17, -1, -1), self.port(card).layout().profiles, strict=False))
        if index not in profiles:
            return NOT_SUPPORTED
        info, known = out._obj, profiles[index]
        info.id, info.name, info.instanceCount = known.id, f"MIG {known.name}".encode(), known.limit
        info.memorySizeMB = known.memory_mb or 0
        info.decoderCount, info.encoderCount = known.decoders, known.encoders
        info.jpegCount, info.ofaCount = known.jpeg_engines, known.ofa_engines
        return 0

    def DeviceGetGpuInstancePossiblePlacements_v2(self, card, profile, array, count):
        known = self.profile(card, profile)
        for place, start in zip(array or (), known.starts, strict=False):
            place.start, place.size = start, known.size
        put(count, len(known.starts))

    def DeviceCreateGpuInstanceWithPlacement(self, card, profile, placement, out):
        start = placement._obj.start
        if any(each.start == start for each in self.port(card).layout().instances):
            return NO_ROOM
        self.port(card).create(profile, start)
        [made] = (each for each in self.port(card).layout().instances if each.start == start)
        self.empty.add(number(card) + made.id)
        return put(out, number(card) + made.id)

    def DeviceGetGpuInstances(self, card, profile, array, count):
        instances = self.port(card).layout().instances
        fill(array, count, [number(card) + i.id for i in instances if i.profile == profile])

    def DeviceGetGpuInstanceById(self, card, instance, out):
        put(out, number(card) + instance)

    def GpuInstanceGetInfo(self, handle, out):
        info = out._obj
        info.id, info.profileId, info.placement.start, info.placement.size = self.instance(handle)[
            :4
        ]

    def GpuInstanceGetComputeInstanceProfileInfoV(self, handle, index, engines, out):
        if index > 2:
            return NOT_SUPPORTED
        out._obj.id, out._obj.sliceCount, out._obj.instanceCount = 10 + index, index + 1, 1
        return 0

    def GpuInstanceGetComputeInstances(self, handle, profile, array, count):
        there = (
            number(handle) not in self.empty and self.computes.get(number(handle), 12) == profile
        )
        fill(array, count, [number(handle)] * there)

    def GpuInstanceCreateComputeInstance(self, handle, profile, out):
        if number(handle) not in self.empty:
            return NO_ROOM
        self.empty.remove(number(handle))
        self.computes[number(handle)] = profile
        return put(out, number(handle))

    def ComputeInstanceDestroy(self, handle):
        if any(each.opened for each in self.host.holders(self.instance(handle).nodes[:1])):
            return IN_USE
        return self.empty.add(number(handle))

    def GpuInstanceDestroy(self, handle):
        if number(handle) not in self.empty:
            return IN_USE
        self.empty.remove(number(handle))
        return self.port(handle).destroy(number(handle) % CARD_STEP)

    def DeviceGetMaxMigDeviceCount(self, card, out):
        put(out, 8)

    def DeviceGetMigDeviceHandleByIndex(self, card, index, out):
        handle = number(card) + index.value
        there = handle not in self.empty and self.instance(handle)
        return put(out, handle) if there else NOT_FOUND

    def DeviceGetGpuInstanceId(self, handle, out):
        put(out, number(handle) % CARD_STEP)

    def DeviceGetComputeInstanceId(self, handle, out):
        put(out, 0)


def install(monkeypatch, directory, machine):
    """Make every simulated host ask NVML through pynvml, about the machine in `directory`."""
    host = SimulatedHost(directory / "agents/one/machine.json", machine)
    library, proc = Library(host), directory / "proc"
    monkeypatch.setattr(SimulatedHost, "nvml", lambda self, address: LibraryNvml(address))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(privileged.context, "client_mode", False)
    monkeypatch.setattr(nodes, "PROC", proc)
    monkeypatch.setattr(nodes, "make", library.made_nodes.extend)
    monkeypatch.setattr(kernel_log, "KMSG", directory / "kmsg")
    (directory / "kmsg").touch()
    (proc / "driver/nvidia-caps").mkdir(parents=True)
    (proc / "driver/nvidia-caps/mig-minors").write_text(mig_minors())
    return library


def mig_minors():
    """As NVIDIA's driver numbers them: each GPU instance, and then its eight compute instances."""
    parts = ("", *(f"/ci{n}" for n in range(8)))
    names = [f"gpu{g}/gi{i}{part}/access" for g in range(8) for i in range(15) for part in parts]
    return "".join(f"{name} {n}\n" for n, name in enumerate(["config", "monitor", *names], 1))
