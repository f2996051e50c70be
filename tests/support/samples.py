"""Public captures and bitstreams, which are not part of the project.

`ACCEL_SAMPLES` names a folder that holds them, with an `expected.json` of the bitstreams' values.
The tests need 2 GiB of scratch disk. The files, and where they come from:

* gbs/nlb0-header.gbs: test data of intel/intel-device-plugins-for-kubernetes.
* xclbin/aws-vector-add.xclbin, vck190-no-ip-layout.xclbin and pynq-default.xclbin: aws/aws-fpga,
  Xilinx/XRT and Xilinx/PYNQ.
* sysfs/dfl-d5005.tar.gz, dfl-a10.tar.gz and legacy-a10.tar.gz: mock trees of OFS/opae-sdk.
* sysfs/nvidia-a2-host.umockdev, nvidia-a2-vf-mdev.tar.gz and nvidia-l40s-vf-vfio.tar.gz: test data
  of harvester/pcidevices.
* nvidia/nvidia-smi-{a100,h100,gb300,l40s,t4}.xml: hardware captures in NVIDIA/k8s-test-infra.
* nvidia/nvidia-smi-a100-mig.xml: a100-sxm4-v12.xml in influxdata/telegraf's test data.
* nvidia/mig-parted-layouts.yaml: config-default.yaml of NVIDIA/mig-parted.
* topology/aws-p4d-24xl-topo.xml, azure-nd{v4,v5}-topo.xml and rccl-topo_8p_940{,vm}.xml:
  aws/aws-ofi-nccl, Azure/azhpc-images and ROCm/rccl.
* topology/hwloc-nvidiaDGX2.xml and hwloc-power8-nvlink.xml: test data of open-mpi/hwloc. The second
  is its power8gpudistances.xml.
* traces/openb_{node_list_gpu_node,pod_list_default,pod_list_multigpu50}.csv: Alibaba's 2023 GPU
  trace, from hkust-adsl/kubernetes-scheduler-simulator.
"""

import os
import tarfile
from pathlib import Path


def sample(name):
    assert os.environ.get("ACCEL_SAMPLES"), "set ACCEL_SAMPLES; tests/support/samples.py says how"
    return Path(os.environ["ACCEL_SAMPLES"], name)


def unpacked_sysfs(name, directory):
    with tarfile.open(sample(f"sysfs/{name}.tar.gz")) as archive:
        archive.extractall(directory, filter="tar")
    return next(path for path in (directory / "sys", directory / "tmp/sys") if path.is_dir())
