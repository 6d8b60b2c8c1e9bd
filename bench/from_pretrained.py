"""The benchmark's real loader: from_pretrained of the folder in argv[1], with a cast to float32.

It prints one line of JSON when the model is built, and another when it has compared the model with its files.
"""

import json
import sys
import time
from pathlib import Path


def main(folder: Path) -> None:
    began = time.monotonic()
    import torch
    from safetensors import safe_open

    # transformers imports its modelling code only when an architecture is named.
    from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    import_seconds = time.monotonic() - began

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(json.dumps({"import_seconds": import_seconds, "cpu_seconds": time.process_time()}), flush=True)

    loaded = model.state_dict()
    compared = 0
    wrong = []
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, framework="pt") as stored:
            for name in loaded.keys() & stored.keys():
                compared += 1
                # By their bits, since noise has NaNs.
                want = stored.get_tensor(name).to(torch.float32).view(torch.int32)
                if not torch.equal(loaded[name].view(torch.int32), want):
                    wrong.append(name)
    print(json.dumps({"compared": compared, "wrong": wrong}), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
