"""Implements `Nvml` with pynvml. The calls that need root run in the privileged helper."""

import ctypes
import errno
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from accel.drivers import privileged
from accel.drivers.contract.nvml import (
    CONTROL_NODES,
    GpuStatus,
    MigInstance,
    MigLayout,
    MigProfile,
    NvLink,
    Nvml,
    VgpuType,
    XidEntry,
)
from accel.drivers.host_access import pci, tools
from accel.drivers.nvidia import kernel_log, nodes

NO_PROFILE = 0xFFFFFFFF
# Values of nvmlDeviceGpuRecoveryAction_t. The others concern the traffic between GPUs.
RESET_ACTIONS = (1, 4, 6)  # GPU_RESET, DRAIN_AND_RESET, BUS_RESET
REBOOT_ACTIONS = (2, 7)  # NODE_REBOOT, SYSTEM_REBOOT


class LibraryNvml(Nvml):
    """`Nvml` for the real card at a PCI address."""

    def __init__(self, address: str) -> None:
        self._address = address

    def is_installed(self) -> bool:
        return importlib.util.find_spec("pynvml") is not None

    def status(self) -> GpuStatus:
        with _session(self._address) as (nv, card):
            mode = _call_if_supported(nv, nv.nvmlDeviceGetMigMode, card)
            if not (mode and mode[0]):
                return _query_status(nv, card)
        types, *others = read_status(self._address)
        return GpuStatus(tuple(map(VgpuType._make, types)), *others)

    def layout(self) -> MigLayout:
        profiles, instances = read_layout(self._address)
        return MigLayout(
            tuple(map(MigProfile._make, profiles)), tuple(map(MigInstance._make, instances))
        )

    def nvlinks(self) -> tuple[NvLink, ...]:
        with _session(self._address) as (nv, card):
            return tuple(
                _nvlink(nv, card, number)
                for number in range(nv.NVML_NVLINK_MAX_LINKS)
                if _call_if_supported(nv, nv.nvmlDeviceGetNvLinkState, card, number)
                == nv.NVML_FEATURE_ENABLED
            )

    def set_mig(self, on: bool) -> None:
        set_mig(self._address, on)

    def enable_persistence(self) -> None:
        enable_persistence(self._address)

    def make_nodes(self, paths: Sequence[str]) -> None:
        nodes.make(list(paths))

    def kernel_log(self, as_root: bool) -> tuple[XidEntry, ...]:
        read = kernel_log.read_as_root if as_root else kernel_log.read
        return tuple(map(XidEntry._make, read(self._address)))

    def log_reset(self) -> None:
        kernel_log.record_reset(self._address)

    def create(self, profile: int, start: int) -> None:
        create(self._address, profile, start)

    def destroy(self, instance: int) -> None:
        destroy(self._address, instance)

    def lock_for_unbind(self) -> bool:
        return bool(set_unbind_lock(self._address, True))

    def unlock(self) -> None:
        set_unbind_lock(self._address, False)


@privileged.context.entrypoint
def read_status(address: str) -> tuple[Any, ...]:
    """Return a GpuStatus as plain tuples. In MIG mode, only root sees the card's whole memory."""
    with _session(address) as (nv, card):
        types, *others = _query_status(nv, card)
        return [tuple(each) for each in types], *others


@privileged.context.entrypoint
def read_layout(address: str) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """Return the card's MIG profiles and instances, which NVML shows only to root.

    They are plain tuples, because privsep carries nothing else.
    """
    with _session(address) as (nv, card):
        on = nv.nvmlDeviceGetMigMode(card)[0]
        profiles, instances = [], []
        devices = _mig_devices(nv, card) if on else {}
        for info in _profiles(nv, card):
            places = _placements(nv, card, info)
            if places:
                profile = MigProfile(
                    id=info.id,
                    name=info.name.removeprefix("MIG "),
                    limit=info.instanceCount,
                    size=places[0].size,
                    starts=tuple(place.start for place in places),
                    memory_mb=info.memorySizeMB,
                    decoders=info.decoderCount,
                    encoders=info.encoderCount,
                    jpeg_engines=info.jpegCount,
                    ofa_engines=info.ofaCount,
                )
                profiles.append(profile)
            for _, made in _instances(nv, card, info) if on else ():
                place, device = made.placement, devices.get(made.id, ("", ()))
                instances.append(MigInstance(made.id, info.id, place.start, place.size, *device))
        return [tuple(each) for each in profiles], [tuple(each) for each in instances]


@privileged.context.entrypoint
def set_mig(address: str, on: bool) -> None:
    """Request that the card's MIG mode be turned on or off."""
    with _session(address) as (nv, card):
        nv.nvmlDeviceSetMigMode(card, int(on))


@privileged.context.entrypoint
def enable_persistence(address: str) -> None:
    """Turn on the kernel driver's own persistence mode for the card."""
    with _session(address) as (nv, card):
        nv.nvmlDeviceSetPersistenceMode(card, nv.NVML_FEATURE_ENABLED)


@privileged.context.entrypoint
def create(address: str, profile: int, start: int) -> None:
    """Create a MIG GPU instance at slice `start` and its compute instance, where missing."""
    with _session(address) as (nv, card):
        info = next((each for each in _profiles(nv, card) if each.id == profile), None)
        places = [p for p in _placements(nv, card, info) if p.start == start] if info else []
        if info is None or not places:
            raise OSError(errno.EINVAL, f"MIG profile {profile} cannot start at slice {start}")
        there = [h for h, made in _instances(nv, card, info) if made.placement.start == start]
        if there:
            instance = there[0]
        else:
            place = ctypes.byref(places[0])
            instance = nv.nvmlDeviceCreateGpuInstanceWithPlacement(card, profile, place)
        if not _compute_instances(nv, instance):
            widest = max(
                _compute_profiles(nv, instance), key=lambda c: (c.sliceCount, c.multiprocessorCount)
            )
            nv.nvmlGpuInstanceCreateComputeInstance(instance, widest.id)


@privileged.context.entrypoint
def destroy(address: str, number: int) -> None:
    """Remove the MIG GPU instance with this id, and its compute instances."""
    with _session(address) as (nv, card):
        instance = nv.nvmlDeviceGetGpuInstanceById(card, number)
        for compute in _compute_instances(nv, instance):
            nv.nvmlComputeInstanceDestroy(compute)
        nv.nvmlGpuInstanceDestroy(instance)


@privileged.context.entrypoint
def set_unbind_lock(address: str, on: bool) -> bool:
    """Take or release the card's unbind lock, and return whether that succeeded."""
    tools.require_gpu_address(address)
    lock = nodes.PROC / "driver/nvidia/gpus" / address / "unbindLock"
    if not lock.exists():  # Only the vGPU host driver has it.
        return True
    lock.write_text(f"{on:d}\n")
    return lock.read_text().strip() == f"{on:d}"


@contextmanager
def _session(address: str) -> Iterator[tuple[Any, Any]]:
    """Initialize NVML, yield the pynvml module and the card's handle, and shut NVML down.

    Each call has its own session, as an open one keeps the card from being unbound or
    repartitioned. NVML's errors become OSErrors.
    """
    tools.require_gpu_address(address)
    try:
        import pynvml as nv
    except ImportError:
        raise OSError(errno.ENOSYS, "NVML is not installed; install accel[nvidia]") from None
    numbers = {nv.NVML_ERROR_IN_USE: errno.EBUSY, nv.NVML_ERROR_LIBRARY_NOT_FOUND: errno.ENOSYS}
    try:
        # Attaching every card would let a broken one fail the others.
        nv.nvmlInitWithFlags(nv.NVML_INIT_FLAG_NO_ATTACH)
        try:
            yield nv, nv.nvmlDeviceGetHandleByPciBusId(address)
        finally:
            nv.nvmlShutdown()
    except nv.NVMLError as error:
        raise OSError(numbers.get(error.value, errno.EIO), f"NVML: {error}") from None


def _call_if_supported(nv: Any, call: Callable[..., Any], *arguments: object) -> Any:
    """Call an NVML function. Return None for a feature or an index that the card lacks."""
    try:
        return call(*arguments)
    except nv.NVMLError as error:
        absent = (
            nv.NVML_ERROR_NOT_SUPPORTED,
            nv.NVML_ERROR_INVALID_ARGUMENT,
            nv.NVML_ERROR_NOT_FOUND,
        )
        if error.value not in absent:
            raise
        return None


def _query_status(nv: Any, card: Any) -> GpuStatus:
    """Collect a card's GpuStatus, within an NVML session."""

    def ask(call: Callable[..., Any], *arguments: object) -> Any:
        return _call_if_supported(nv, call, card, *arguments)

    mig, pending = ask(nv.nvmlDeviceGetMigMode) or (None, None)
    # In MIG mode, processes run in instances.
    lists = nv.nvmlDeviceGetComputeRunningProcesses, nv.nvmlDeviceGetGraphicsRunningProcesses
    processes = [] if mig else [process for each in lists for process in ask(each) or ()]
    memory = ask(nv.nvmlDeviceGetMemoryInfo)
    guests = nv.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH, nv.NVML_GPU_VIRTUALIZATION_MODE_VGPU
    uncorrected = nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC
    *_, remapping_pending, remapping_failed = ask(nv.nvmlDeviceGetRemappedRows) or (0, 0)
    # Drivers before R565 have no such field.
    fields = ask(nv.nvmlDeviceGetFieldValues, [nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]) or ()
    action = next((f.value.uiVal for f in fields if f.nvmlReturn == nv.NVML_SUCCESS), None)
    return GpuStatus(
        types=tuple(_vgpu_type(nv, card, k) for k in ask(nv.nvmlDeviceGetSupportedVgpus) or ()),
        mig=None if mig is None else bool(mig),
        processes=len({process.pid for process in processes}),
        display=bool(ask(nv.nvmlDeviceGetDisplayActive)),
        persistent=bool(ask(nv.nvmlDeviceGetPersistenceMode)),
        name=nv.nvmlDeviceGetName(card),
        memory_mb=memory.total >> 20 if memory else None,
        uuid=nv.nvmlDeviceGetUUID(card),
        minor=nv.nvmlDeviceGetMinorNumber(card),
        mig_pending=mig != pending,
        in_guest=ask(nv.nvmlDeviceGetVirtualizationMode) in guests,
        ecc_errors=ask(nv.nvmlDeviceGetTotalEccErrors, *uncorrected) or 0,
        needs_reset=bool(
            action in RESET_ACTIONS
            or remapping_pending
            or ask(nv.nvmlDeviceGetRetiredPagesPendingStatus)
        ),
        needs_reboot=action in REBOOT_ACTIONS,
        remapping_failed=bool(remapping_failed),
        module_id=_module_id(nv, card),
    )


def _module_id(nv: Any, card: Any) -> int | None:
    """Return the card's module id, or None if it is on no baseboard or its driver is too old."""
    with suppress(nv.NVMLError):
        # pynvml's default for this buffer is shared by all threads.
        return int(nv.nvmlDeviceGetModuleId(card, ctypes.c_uint())) or None
    return None


def _nvlink(nv: Any, card: Any, number: int) -> NvLink:
    """Return what is at the other end of an active NVLink."""
    kind = _call_if_supported(nv, nv.nvmlDeviceGetNvLinkRemoteDeviceType, card, number)
    if kind == nv.NVML_NVLINK_DEVICE_TYPE_SWITCH:  # Its PCI address may be invalid, or refused.
        return NvLink(to_switch=True)
    info = _call_if_supported(nv, nv.nvmlDeviceGetNvLinkRemotePciInfo, card, number)
    with suppress(ValueError):
        return NvLink(False, pci.normalize_address(info.busId if info else ""))
    return NvLink(to_switch=False)


def _vgpu_type(nv: Any, card: Any, kind: int) -> VgpuType:
    """Collect the VgpuType with this id, within an NVML session."""
    profile = _call_if_supported(nv, nv.nvmlVgpuTypeGetGpuInstanceProfileId, kind)
    return VgpuType(
        id=kind,
        name=nv.nvmlVgpuTypeGetName(kind),
        framebuffer_mb=nv.nvmlVgpuTypeGetFramebufferSize(kind) >> 20,
        limit=nv.nvmlVgpuTypeGetMaxInstances(card, kind),
        heads=nv.nvmlVgpuTypeGetNumDisplayHeads(kind),
        profile=None if profile == NO_PROFILE else profile,
    )


def _profiles(nv: Any, card: Any) -> list[Any]:
    """Return the card's MIG profiles. NVML lists them by index, but other calls take their id."""
    indexes = range(nv.NVML_GPU_INSTANCE_PROFILE_COUNT)
    found = (
        _call_if_supported(nv, nv.nvmlDeviceGetGpuInstanceProfileInfo, card, i) for i in indexes
    )
    return [each for each in found if each is not None]


def _placements(nv: Any, card: Any, profile: Any) -> list[Any]:
    """Return the ranges of slices at which an instance of a MIG profile may be placed."""
    call, count = nv.nvmlDeviceGetGpuInstancePossiblePlacements, ctypes.c_uint()
    _call_if_supported(nv, call, card, profile.id, None, ctypes.byref(count))
    if not count.value:
        return []
    return _call_with_array(call, card, profile.id, nv.c_nvmlGpuInstancePlacement_t, count.value)


def _instances(nv: Any, card: Any, profile: Any) -> list[tuple[Any, Any]]:
    """Return the handle and the info of each existing GPU instance of a MIG profile."""
    call, kind = nv.nvmlDeviceGetGpuInstances, nv.c_nvmlGpuInstance_t
    handles = _call_with_array(call, card, profile.id, kind, profile.instanceCount)
    return [(handle, nv.nvmlGpuInstanceGetInfo(handle)) for handle in handles]


def _compute_profiles(nv: Any, instance: Any) -> list[Any]:
    """Return the compute instance profiles that a GPU instance supports."""
    call = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo
    shared = nv.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    indexes = range(nv.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    found = (_call_if_supported(nv, call, instance, index, shared) for index in indexes)
    return [each for each in found if each is not None]


def _compute_instances(nv: Any, instance: Any) -> list[Any]:
    """Return the handles of a GPU instance's compute instances."""
    call, kind = nv.nvmlGpuInstanceGetComputeInstances, nv.c_nvmlComputeInstance_t
    profiles = _compute_profiles(nv, instance)
    return [
        c for p in profiles for c in _call_with_array(call, instance, p.id, kind, p.instanceCount)
    ]


def _call_with_array(
    call: Callable[..., Any], owner: Any, profile: int, kind: Any, size: int
) -> list[Any]:
    """Call an NVML function that fills an array of up to `size` items of C type `kind`."""
    array, count = (kind * size)(), ctypes.c_uint(size)
    call(owner, profile, array, ctypes.byref(count))
    return list(array[: count.value])


def _mig_devices(nv: Any, card: Any) -> dict[int, tuple[str, tuple[str, ...]]]:
    """Return the UUID and the nodes of each GPU instance with a compute instance, by its id."""
    gpu, devices = nv.nvmlDeviceGetMinorNumber(card), {}
    minors = nodes.mig_minors()
    for index in range(nv.nvmlDeviceGetMaxMigDeviceCount(card)):
        device = _call_if_supported(nv, nv.nvmlDeviceGetMigDeviceHandleByIndex, card, index)
        if device is None:
            continue
        number = nv.nvmlDeviceGetGpuInstanceId(device)
        outer = f"gpu{gpu}/gi{number}"
        inner = f"{outer}/ci{nv.nvmlDeviceGetComputeInstanceId(device)}"
        own = (f"/dev/nvidia-caps/nvidia-cap{minors[name]}" for name in (inner, outer))
        devices[number] = nv.nvmlDeviceGetUUID(device), (*own, f"/dev/nvidia{gpu}", *CONTROL_NODES)
    return devices
