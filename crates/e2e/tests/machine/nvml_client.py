"""Prints what NVIDIA's own binding reads of the second GPU."""

import json

import pynvml as nvml


def error_past_the_end() -> str:
    try:
        nvml.nvmlDeviceGetHandleByIndex(nvml.nvmlDeviceGetCount())
    except nvml.NVMLError as error:
        return str(error)
    return "none"


def describe() -> dict[str, object]:
    first = nvml.nvmlDeviceGetHandleByIndex(0)
    uuid = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(1))
    gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
    pci = nvml.nvmlDeviceGetPciInfo(gpu)
    memory = nvml.nvmlDeviceGetMemoryInfo(gpu)
    v2 = nvml.nvmlDeviceGetMemoryInfo(gpu, version=nvml.nvmlMemory_v2)
    path = nvml.nvmlDeviceGetTopologyCommonAncestor(first, gpu)
    processes = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
    return {
        "driver": nvml.nvmlSystemGetDriverVersion(),
        "cuda": nvml.nvmlSystemGetCudaDriverVersion_v2(),
        "count": nvml.nvmlDeviceGetCount(),
        "index": nvml.nvmlDeviceGetIndex(gpu),
        "name": nvml.nvmlDeviceGetName(gpu),
        "minor": nvml.nvmlDeviceGetMinorNumber(gpu),
        "pci": [pci.busId, pci.pciDeviceId],
        "capability": nvml.nvmlDeviceGetCudaComputeCapability(gpu),
        "mig": nvml.nvmlDeviceGetMigMode(gpu),
        "memory": [memory.total >> 20, memory.used >> 20],
        "memoryV2": [v2.total >> 20, v2.reserved >> 20, v2.used >> 20],
        "oneSwitch": path == nvml.NVML_TOPOLOGY_SINGLE,
        "nvlink": [
            nvml.nvmlDeviceGetNvLinkState(gpu, 17),
            nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu, 17).busId,
        ],
        "processes": [[each.pid, each.usedGpuMemory >> 20] for each in processes],
        "pastTheEnd": error_past_the_end(),
    }


nvml.nvmlInit()
print(json.dumps(describe()))
nvml.nvmlShutdown()
