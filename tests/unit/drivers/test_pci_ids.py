"""Products' names from `pci.ids`."""

import os

import pytest

from accel.drivers.host_access import pci_ids
from accel.drivers.linux import LinuxHost

IDS = """\
# A comment
1002  Advanced Micro Devices, Inc. [AMD/ATI]
\t74a1  Aqua Vanjaram [Instinct MI300X]
10de  NVIDIA Corporation
\t2302  GH100
\t\t10de 2331  A subsystem
# A comment among the products

\t2330  GH100 [H100 SXM5 80GB]
\t2339  GH100[H100]
144d  Samsung Electronics Co Ltd
\ta824  NVMe SSD Controller PM173X
15b3  Mellanox Technologies
\t1021  MT2910 Family [ConnectX-7]
8086  Intel Corporation
\t0a54  NVMe Datacenter SSD [3DNAND, Beta Rock Controller]
\t0b30  Intel FPGA card
\t56c0  ATS-M [Data Center GPU Flex 170]
"""
NAMES = {
    "10de:2330": "NVIDIA H100 SXM5 80GB",
    "10de:2339": "NVIDIA H100",
    "10de:2302": "NVIDIA GH100",
    "1002:74a1": "AMD Instinct MI300X",
    "15b3:1021": "Mellanox ConnectX-7",
    "144d:a824": "Samsung NVMe SSD Controller PM173X",
    "8086:56c0": "Intel Data Center GPU Flex 170",
    "8086:0a54": "Intel NVMe Datacenter SSD [3DNAND, Beta Rock Controller]",
    "8086:0b30": "Intel FPGA card",
    # A subsystem's id, the next vendor's product, an unknown vendor, and no ids.
    "10de:2331": None,
    "10de:a824": None,
    "1234:2330": None,
    ".*:.*": None,
    ":": None,
}


@pytest.mark.parametrize(
    "content",
    [
        IDS.encode(),
        IDS.replace("\n", "\r\n").encode(),
        IDS.partition("\n")[2].rstrip().encode("utf-8-sig"),
        IDS.replace("A comment", "X²").encode("latin-1"),
    ],
    ids=["plain", "crlf", "bom", "latin-1"],
)
def test_an_entry_becomes_the_name_that_people_know(tmp_path, content):
    (file := tmp_path / "pci.ids").write_bytes(content)
    assert {ids: pci_ids.product_name(*ids.split(":"), [file]) for ids in NAMES} == NAMES


def test_the_file_may_be_absent_and_is_read_again_when_it_changes(tmp_path):
    files = [tmp_path / "absent", tmp_path, tmp_path / "pci.ids"]
    assert pci_ids.product_name("10de", "2330", files) is None

    files[-1].write_text(IDS.replace("2330", "2331"))
    os.utime(files[-1], (0, 0))
    assert pci_ids.product_name("10de", "2330", files) is None

    files[-1].write_text(IDS)
    assert pci_ids.product_name("10de", "2330", files) == "NVIDIA H100 SXM5 80GB"


@pytest.mark.skipif(not any(map(os.path.exists, pci_ids.FILES)), reason="pci.ids is not installed")
def test_a_real_host_reads_the_distributions_file():
    assert LinuxHost().pci_name("10de", "1eb8") == "NVIDIA Tesla T4"
