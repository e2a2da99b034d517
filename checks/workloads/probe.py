"""What this environment offers. Unlike the others it must run where torch does not."""

import json
import os


def main() -> None:
    found = {"cores": len(os.sched_getaffinity(0))}  # type: dict[str, object]
    try:
        import torch

        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        found["cuda_devices"] = [torch.cuda.get_device_name(index) for index in gpus]
        found["torch"] = torch.__version__
    except Exception as error:  # a broken installation can raise anything
        found["torch_error"] = f"{type(error).__name__}: {error}"
    with open(os.environ["GPUTUI_RECORDS"], "w") as records:  # noqa: PTH123
        json.dump(found, records)


if __name__ == "__main__":
    main()
