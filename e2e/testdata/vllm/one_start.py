"""Start the stand-in on each model path in turn, and print what the load format logs, and the model's output."""

import logging
import sys

import nets
import stand_in
import stoke_vllm

stand_in.install("old")
stoke_vllm.register()
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")

for path in sys.argv[1:]:
    stand_in.ROTARY_MODULES.clear()
    config = nets.make_config(path)
    model = nets.stoke_loader().load_model(config, config.model_config)
    print(model(nets.INPUT))
