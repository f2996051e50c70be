"""Tests that run in the kernel lab's guest.

They load modules and write to sysfs, so they refuse to run anywhere else. `virt` gives real VFIO
devices to inner machines, and compares QMP's `query-pci` with the ledger. A bare-metal program in
one of them computes with QEMU's `edu` device, and raises an interrupt that the host has steered. It
borrows Debian's libvirt bindings, so it needs Python 3.11.

`pools` and `test_unprivileged` have no short form.
"""
