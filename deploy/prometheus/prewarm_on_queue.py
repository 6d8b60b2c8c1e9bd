#!/usr/bin/env python3
"""Prewarm more nodes for each model whose queue has grown, before its autoscaler adds replicas.

    STOKE_HINTS=http://hints:7070 STOKE_TOKEN_FILE=/etc/stoke/token prewarm_on_queue.py http://prometheus:9090

The query must give, for each label `model_name`, the number of nodes that should have the model. The
default is for vLLM: its replicas now, and one more for every 8 requests that wait.
"""

import argparse
import json
import math
import subprocess
import sys
import time
import urllib.parse
import urllib.request

WAITING = "vllm:num_requests_waiting"
QUERY = f"count by (model_name) ({WAITING}) + (sum by (model_name) ({WAITING}) / 8 >= 1)"


def wanted(prometheus: str, query: str) -> dict[str, float]:
    url = f"{prometheus.rstrip('/')}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    with urllib.request.urlopen(url, timeout=10) as reply:
        samples = json.load(reply)["data"]["result"]
    return {sample["metric"]["model_name"]: float(sample["value"][1]) for sample in samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prometheus", help="its URL")
    parser.add_argument("--query", default=QUERY)
    parser.add_argument("--most", type=int, default=16, help="nodes for one model")
    parser.add_argument("--every", type=float, default=15, help="seconds")
    args = parser.parse_args()
    while True:
        try:
            for model, nodes in wanted(args.prometheus, args.query).items():
                # Nodes that have the model count, so asking again fetches nothing.
                count = str(math.floor(min(nodes, args.most)))
                subprocess.run(["stoke", "prewarm", "--count", count, "--", model], check=False)
        except (OSError, KeyError, ValueError) as error:
            print(f"cannot prewarm: {error!r}; check the URL and the query", file=sys.stderr)
        time.sleep(args.every)


if __name__ == "__main__":
    main()
