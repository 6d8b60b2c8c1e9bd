"""Small models for the stand-in, with what makes vLLM's hard to restore."""

import collections
import dataclasses
import functools
import random
from types import SimpleNamespace

import stand_in
import torch
from torch.nn import Module, Parameter

INPUT = torch.arange(4.0, dtype=torch.float64)

# Like vLLM's compiled operators, these cannot run on the meta device.
extension = torch.library.Library("extension", "DEF")
extension.define("repack(Tensor weight) -> Tensor")
extension.impl("repack", lambda weight: weight.flip(0), "CPU")
extension.define("make_handle(Tensor weight) -> int")
extension.impl("make_handle", lambda weight: 1, "CPU")


@dataclasses.dataclass(frozen=True, slots=True)
class Helper:
    held: object


class QuantConfig:
    def __init__(self):
        self.done = []


class LoadingParameter(Parameter):
    pass


class Method:
    """Processes a layer in all the ways that vLLM's quantisation methods do."""

    def __init__(self, config, opts_in):
        self.config = config
        self.supports_pre_processed_weights = opts_in

    def process_weights_after_loading(self, layer):
        self.config.done.append(layer.name)
        if stand_in.flags.already_processed:
            assert self.supports_pre_processed_weights and not layer.weight.is_meta
        else:
            layer.weight = Parameter(torch.ops.extension.repack(layer.weight).t(), requires_grad=False)
            layer._k_scale.copy_(layer.k_scale.to("cpu").tolist() if layer.k_scale > 0 else 1.0)
            layer.workspace = Parameter(torch.zeros(4), requires_grad=False)
            layer.is_repacked = True
            del layer.k_scale
        layer._k_scale_float = layer._k_scale.item()
        row = layer.weight[1]
        layer.kernel = Helper(lambda x: x + row)


class Layer(Module):
    def __init__(self, config, name):
        super().__init__()
        layers = config.compilation_config.static_forward_context
        if name in layers:
            raise ValueError(f"Duplicate layer name: {name}")
        layers[name] = self
        self.name = name
        self.weight = LoadingParameter(torch.empty(4, 4), requires_grad=False)
        self.weight.output_dim = 0
        self.k_scale = Parameter(torch.tensor(-1.0), requires_grad=False)
        self._k_scale = torch.tensor(1.0)
        self._k_scale_float = 1.0
        self.slopes = torch.arange(4).tolist()
        self.device = self.weight.device
        self.rotary = rotary("used")
        self.quant_method = Method(config.quant_config, config.opts_in)

    def forward(self, x):
        x = self.kernel.held(x @ self.weight) * self._k_scale_float + self._k_scale
        return x + self.rotary.table + torch.tensor(self.slopes, device=self.device)


def rotary(key):
    if key not in stand_in.ROTARY_MODULES:
        stand_in.ROTARY_MODULES[key] = Module()
        stand_in.ROTARY_MODULES[key].register_buffer("table", torch.arange(4.0).cos(), persistent=False)
    return stand_in.ROTARY_MODULES[key]


class Net(Module):
    def __init__(self, config, prefix):
        super().__init__()
        rotary("unused")
        self.embed = Parameter(torch.empty(4))
        self.embed.weight_loader = self.load_weights
        self.head = self.embed
        self.layer = Layer(config, f"{prefix}layer")
        self.has_own_head = True

    def load_weights(self, weights):
        self.embed.data.copy_(weights["weight"][0])
        self.layer.weight.data.copy_(weights["weight"])
        self.layer.k_scale.data.copy_(weights["k_scale"])
        self.has_own_head = "head" in weights
        self.fused = weights["weight"].sum(0)

    def forward(self, x):
        return (self.layer(x + self.embed) * self.head + self.fused + self.has_own_head).tolist()


def net_with(after_processing):
    """A Net whose processing ends with another step."""

    class Last(Method):
        def process_weights_after_loading(self, layer):
            super().process_weights_after_loading(layer)
            after_processing(layer)

    def architecture(config, prefix):
        net = Net(config, prefix)
        net.layer.quant_method = Last(config.quant_config, config.opts_in)
        return net

    return architecture


def in_module(value):
    module = Module()
    module.held = value
    return module


def in_tensor(value):
    tensor = torch.ones(1)
    tensor.held = [value]
    return tensor


# Ways to hold a value, each with the way to get it back.
HOLDERS = [
    (lambda value: [0, value], lambda holder: holder[1]),
    (lambda value: (value, "a"), lambda holder: holder[0]),
    (lambda value: {"a.b": value}, lambda holder: holder["a.b"]),
    (lambda value: {torch.float16: value}, lambda holder: holder[torch.float16]),
    (lambda value: collections.deque([value]), lambda holder: holder[0]),
    (lambda value: SimpleNamespace(held=value), lambda holder: holder.held),
    (Helper, lambda holder: holder.held),
    (lambda value: lambda: value, lambda holder: holder()),
    (lambda value: lambda held=value: held, lambda holder: holder()),
    (lambda value: functools.partial(print, end=value), lambda holder: holder.keywords["end"]),
    (lambda value: in_module(value).eval, lambda holder: holder.__self__.held),
    (in_module, lambda holder: holder.held),
    (in_tensor, lambda holder: holder.held[0]),
]


class RandomNet(Module):
    """Hides tensors, views of them and aliases in random nests of holders."""

    def __init__(self, config, prefix):
        super().__init__()
        chance = random.Random(config.model_config.nests)
        self.bases = [Parameter(torch.empty(4, 4), requires_grad=False) for _ in range(2)] + [torch.empty(4, 4)]
        tensors = self.bases + [base.T[chance.randrange(4) :: 2] for base in chance.choices(self.bases, k=3)]
        self.routes = []
        for number, value in enumerate(chance.choices(tensors, k=8)):
            route = [chance.randrange(len(HOLDERS)) for _ in range(chance.randrange(4))]
            for way in reversed(route):
                value = HOLDERS[way][0](value)
            setattr(self, f"nest{number}", value)
            self.routes.append(route)

    def load_weights(self, weights):
        for number, base in enumerate(self.bases):
            base.data.copy_(weights["weight"] + number)

    def hidden(self):
        found = list(self.bases)
        for number, route in enumerate(self.routes):
            value = getattr(self, f"nest{number}")
            for way in route:
                value = HOLDERS[way][1](value)
            found.append(value)
        return found


def make_config(path, architecture=Net, **changes):
    """A name in `changes` is a path in the config, with __ for each dot."""
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            model=str(path), architecture=architecture, dtype=torch.float64, hf_config=SimpleNamespace(rope_theta=1)
        ),
        load_config=stand_in.LoadConfig("stoke"),
        device_config=SimpleNamespace(device="cpu"),
        compilation_config=SimpleNamespace(static_forward_context={}),
        quant_config=QuantConfig(),
        opts_in=False,
    )
    for name, value in changes.items():
        *owners, last = name.split("__")
        owner = functools.reduce(lambda owner, step: vars(owner).setdefault(step, SimpleNamespace()), owners, config)
        setattr(owner, last, value)
    return config


def stoke_loader():
    return stand_in.LOADERS["stoke"](stand_in.LoadConfig("stoke"))
