"""Outputs in the layouts of dcgmi and nccl-tests, with contents made up for the tests."""

import json

BORDER = f"+{'-' * 27}+{'-' * 48}+\n"
HOT = "Thermal violations totaling 8.0 seconds started at 2.0 seconds into the test for GPU 1"
NO_FABRIC = "Error using CUDA API cuInit: 'system not yet initialized'"

NCCL_RUN = """\
# nThread 1 nGpus 1 minBytes 1024 maxBytes 4096 step: 2(factor) iters: 20 validation: 1
#
# Using devices
#  Rank  0 Group  0 Pid    101 on     n1 device  0 [0x18] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid    102 on     n2 device  0 [0x18] NVIDIA H100 80GB HBM3
#
#   size   count    type   redop   root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
#    (B)  (elements)                       (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)
    1024     256   float     sum     -1    10.0  10.00  10.00      0    10.0  10.00  10.00      0
    2048     512   float     sum     -1    10.0  45.00  45.00      0    10.0  47.50  47.50      0
    4096    1024   float     sum     -1    10.0  40.00  40.00      0    10.0  40.00  40.00      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 32.0833
#
"""


def dcgm_table(*rows):
    lines = [
        f"| {label if start == 0 else '':<26}| {text[start : start + 45]:<47}|\n"
        for label, text in (("Diagnostic", "Result"), *rows)
        for start in range(0, len(text), 45)
    ]
    return BORDER + "".join(lines) + BORDER


def dcgm_json(**tests):
    """In the shape of DCGM 4. Each test has, for each GPU, a status or the message of a failure."""

    def result(gpu, told):
        failed = told not in ("Pass", "Skip", "Warn", "Not Run")
        outcome = {"status": "Fail", "warnings": [{"warning": told}]} if failed else {}
        return {"entity_group": "GPU", "entity_id": gpu, "status": told} | outcome

    listed = [
        {"name": name, "results": [result(*each) for each in enumerate(results)]}
        for name, results in tests.items()
    ]
    root = {"test_categories": [{"category": "Hardware", "tests": listed}]}
    return json.dumps({"DCGM Diagnostic": root, "metadata": {"version": "4.2.3"}}, indent=1)
