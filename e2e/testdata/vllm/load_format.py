"""Drive --load-format stoke through a stand-in for vLLM, against a real daemon and mount.

The arguments are the stand-in's version, the daemon's source folder and its mount. Any others go to
unittest. SEED replays the random models. The daemon's RAM tier has 64 MiB.
"""

import functools
import gc
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import stand_in
import stoke
import stoke_vllm
import torch
from nets import INPUT, Helper, Net, RandomNet, make_config, net_with, rotary, stoke_loader
from safetensors.torch import save_file
from torch.nn import Parameter

VERSION, SOURCE, MOUNT = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
NUMBERS = itertools.count()
PUBLISHED, ATTACHED, ORDINARY = "Stoke published", "Stoke attached", "ordinary loader: "

stand_in.install(VERSION)
stoke_vllm.register()


def write_model(folder, seed=0):
    """Puts the file in place at once, so that the daemon never lists half of it."""
    weight = torch.rand(4, 4, generator=torch.Generator().manual_seed(seed))
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"weight": weight, "k_scale": torch.tensor(0.25 + seed)}, SOURCE / "new")
    os.rename(SOURCE / "new", folder / "model.safetensors")


def new_model():
    name = f"{VERSION}{next(NUMBERS)}"
    write_model(SOURCE / name)
    (SOURCE / name / "config.json").write_text("{}")
    return visible(MOUNT / name)


def visible(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, path
        time.sleep(0.01)
    return path


def ordinary(path, architecture=Net):
    config = make_config(path, architecture)
    stand_in.ROTARY_MODULES.clear()
    return stand_in.LOADERS["auto"](stand_in.LoadConfig("auto")).load_model(config, config.model_config)


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "/memfd:" in line
    return False


def arenas_mapped():
    return Path("/proc/self/maps").read_text().count("/memfd:")


def relations(tensors):
    forms = [(type(tensor), tensor.stride(), tensor.tolist()) for tensor in tensors]
    pairs = itertools.combinations(tensors, 2)
    return forms, [(a is b, a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()) for a, b in pairs]


class Case(unittest.TestCase):
    def load(self, config, words, in_new_process=True, **options):
        """Loads with the format, which must log one line with those words."""
        if in_new_process:
            stand_in.ROTARY_MODULES.clear()
        with self.assertLogs("vllm.stoke", "INFO") as logs:
            model = stoke_loader().load_model(vllm_config=config, model_config=config.model_config, **options)
        self.assertEqual(len(logs.output), 1, logs.output)
        self.assertRegex(logs.output[0], rf"\A.*{words}.*\Z")
        self.assertEqual(torch.get_default_dtype(), torch.float32)
        return model

    def falls_back(self, config, words):
        model = self.load(config, f"{ORDINARY}.*{words}")
        self.assertFalse(is_shared(model.embed))
        self.assertEqual(model(INPUT), ordinary(config.model_config.model)(INPUT))
        return model

    def assert_shared_net(self, model, path):
        self.assertEqual(model(INPUT), ordinary(path)(INPUT))
        self.assertIs(model.head, model.embed)
        self.assertEqual(model.embed.weight_loader, model.load_weights)
        layer = model.layer
        self.assertEqual((type(layer.weight), layer.weight.stride()), (Parameter, (1, 4)))
        self.assertEqual((layer._k_scale_float, layer.is_repacked, hasattr(layer, "k_scale")), (0.25, True, False))
        self.assertTrue(is_shared(model.embed) and is_shared(layer.weight))
        self.assertFalse(any(map(is_shared, (layer.workspace, layer._k_scale, layer.rotary.table))))


class Sharing(Case):
    def test_the_first_start_publishes_and_the_next_attaches(self):
        path = new_model()
        self.assert_shared_net(self.load(make_config(path), PUBLISHED), path)
        with mock.patch.object(stand_in, "load_file", side_effect=AssertionError("it read the weights")):
            attached = self.load(make_config(path), ATTACHED)
        self.assertEqual(list(stand_in.ROTARY_MODULES), ["used"])
        self.assert_shared_net(attached, path)

    def test_random_models(self):
        path = new_model()
        first = int(os.environ.get("SEED") or random.randrange(2**32))
        for seed in range(first, first + 60):
            with self.subTest(SEED=seed):
                config = make_config(path, RandomNet, model_config__nests=seed)
                want = stand_in.LOADERS["auto"](stand_in.LoadConfig("auto")).load_model(config, config.model_config)
                for words in (PUBLISHED, ATTACHED):
                    got = self.load(config, words)
                    self.assertEqual(relations(got.hidden()), relations(want.hidden()))
                    self.assertEqual([is_shared(base) for base in got.bases], [True, True, False])

    def race(self, path, winner):
        """Has another server publish while one is loading. Gives the config of the one that loses."""
        rival = make_config(path, net_with(winner))

        def let_the_rival_start(layer):
            with mock.patch("stoke_vllm._loader._log"), torch.overrides._pop_mode_temporarily():
                stoke_loader().load_model(rival, rival.model_config)

        return make_config(path, net_with(let_the_rival_start))

    def test_a_start_that_loses_the_race_to_publish_shares_the_winners_copy(self):
        path = new_model()
        self.assert_shared_net(self.load(self.race(path, id), ATTACHED), path)

    def test_it_keeps_its_own_if_the_winners_differs(self):
        self.falls_back(self.race(new_model(), lambda layer: layer.weight.mul_(2)), "other bytes for layer.*")

    def test_shared_weights_cannot_be_reloaded(self):
        config = make_config(new_model())
        with self.assertRaisesRegex(RuntimeError, "cannot be reloaded"):
            stoke_loader().load_weights(self.load(config, PUBLISHED), config.model_config)

    def test_importing_the_plug_in_imports_no_torch(self):
        script = "import stoke_vllm, sys; print(sorted({'torch', 'stoke', 'vllm'} & sys.modules.keys()))"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", script], text=True), "[]\n")


class Keys(Case):
    def test_what_changes_the_tensors_gets_a_variant_of_its_own(self):
        path = new_model()
        self.load(make_config(path), PUBLISHED)
        changes = {
            "model_config__dtype": torch.float16,
            "model_config__max_model_len": 7,
            "model_config__hf_config__rope_theta": 2,
            "model_config__a_later_versions_setting": {"a"},
            "quant_config__bits": 4,
            "quant_config__skipped": re.compile("head"),
            "cache_config__cache_dtype": "fp8",
            "parallel_config__tensor_parallel_size": 2,
            "parallel_config__data_parallel_rank": 1,
            "attention_config__backend": "FLASHINFER",
        }
        for name, value in changes.items():
            with self.subTest(name):
                self.load(make_config(path, **{name: value}), PUBLISHED)
        self.load(make_config(path, quant_config__skipped=re.compile("embed")), PUBLISHED)
        patches = [
            mock.patch.dict(stand_in.RANKS, tp=1),
            mock.patch.dict(stand_in.RANKS, pp=1),
            mock.patch.dict(os.environ, VLLM_ATTENTION_BACKEND="FLASHINFER"),
            mock.patch("importlib.metadata.version", return_value="9"),
        ]
        for number, patch in enumerate(patches):
            with self.subTest(number), patch:
                self.load(make_config(path), PUBLISHED)

    def test_where_a_server_runs_does_not(self):
        path = new_model()
        self.load(make_config(path), PUBLISHED)
        link = Path(self.enterContext(tempfile.TemporaryDirectory()), "link")
        link.symlink_to(path)
        config = make_config(link, parallel_config__data_parallel_master_port=1, model_config__served_model_name="a")
        with mock.patch.dict(os.environ, VLLM_HOST_IP="127.0.0.2", VLLM_CACHE_ROOT="/c", VLLM_DIST_IDENT="1"):
            self.assert_shared_net(self.load(config, ATTACHED), path)

    def test_a_path_may_name_its_revision(self):
        path = new_model()
        exact = f"{path}@{stoke._lease.describe(str(path))['revision']}"
        self.load(make_config(exact), PUBLISHED)
        self.assert_shared_net(self.load(make_config(path), ATTACHED), path)

    def test_a_models_checkpoints_are_kept_apart(self):
        path = new_model()
        write_model(SOURCE / path.name / "checkpoint-1", seed=1)
        inner = visible(path / "checkpoint-1")
        for words in (PUBLISHED, ATTACHED):
            for folder in (path, inner):
                want = ordinary(SOURCE / folder.relative_to(MOUNT))(INPUT)
                self.assertEqual(self.load(make_config(folder), words)(INPUT), want)

    def replace_model(self, path):
        before = stoke._lease.describe(str(path))["revision"]
        write_model(SOURCE / path.name, seed=1)
        deadline = time.monotonic() + 60
        while stoke._lease.describe(str(path))["revision"] == before:
            self.assertLess(time.monotonic(), deadline)

    def assert_new_revision_is_not_published(self, path, architecture):
        model = self.load(make_config(path, architecture), PUBLISHED)
        self.assertEqual(model(INPUT), ordinary(SOURCE / path.name)(INPUT))

    def test_a_revision_that_comes_after_the_read_does_not_get_the_old_weights(self):
        path = new_model()
        old = ordinary(path)(INPUT)
        model = self.load(make_config(path, net_with(lambda layer: self.replace_model(path))), "")
        self.assertEqual(model(INPUT), old)
        self.assert_new_revision_is_not_published(path, net_with(id))

    def test_nor_does_one_that_the_mounts_plain_path_lags_behind(self):
        path = new_model()
        old = ordinary(path)(INPUT)  # This load holds the plain path at its revision for some seconds.
        self.replace_model(path)
        self.assert_new_revision_is_not_published(path, Net)
        self.assertNotEqual(ordinary(SOURCE / path.name)(INPUT), old)

    def test_a_revision_that_goes_before_the_read_is_a_fallback(self):
        path = new_model()
        replace_once = functools.cache(lambda: self.replace_model(path))

        def architecture(config, prefix):
            replace_once()
            return Net(config, prefix)

        model = self.load(make_config(path, architecture), f"{ORDINARY}the model changed")
        self.assertEqual(model(INPUT), ordinary(SOURCE / path.name)(INPUT))


class Fallbacks(Case):
    def test_no_daemon(self):
        with mock.patch.dict(os.environ, STOKE_SOCKET=str(SOURCE / "absent")):
            self.falls_back(make_config(new_model()), "no daemon answers")

    def test_a_path_outside_the_mount(self):
        self.falls_back(make_config(SOURCE / new_model().name), "not under the mount")

    def test_a_name_that_is_no_path(self):
        weights = stand_in.load_file(new_model() / "model.safetensors")
        with mock.patch.object(stand_in, "load_file", return_value=weights):
            self.falls_back(make_config("org/name"), "not a folder")

    def test_no_room(self):
        large = net_with(lambda layer: setattr(layer, "large", torch.empty(2**27, dtype=torch.uint8)))
        self.falls_back(make_config(new_model(), large), "MiB")

    def test_a_broken_checkpoint_fails_as_it_would_without_stoke(self):
        config = make_config(new_model())
        failing = mock.patch.object(stand_in, "load_file", side_effect=KeyError("weight"))
        with failing as load_file, self.assertRaises(KeyError):
            stoke_loader().load_model(config, config.model_config)
        self.assertEqual(load_file.call_count, 1)

    def test_options_that_write_to_weights(self):
        path = new_model()
        self.load(make_config(path), PUBLISHED)
        options = {
            "parallel_config__enable_eplb": "expert balancing",
            "model_config__enable_sleep_mode": "sleep mode",
            "cache_config__cpu_offload_gb": "offloading",
            "offload_config__uva__cpu_offload_gb": "offloading",
        }
        for name, words in options.items():
            with self.subTest(name):
                self.falls_back(make_config(path, **{name: 1}), words)

    def test_what_cannot_be_published(self):
        extras = {
            "meta device": lambda layer: torch.empty(1, device="meta"),
            "to_dense": lambda layer: torch.eye(2).to_sparse(),
            "extra holds the address": lambda layer: [layer.weight.data_ptr()],
            "extra holds the address of a": lambda layer: torch.tensor([layer.weight.data_ptr()]),
            "make_handle.*handle": lambda layer: torch.ops.extension.make_handle(layer.weight),
        }
        for words, extra in extras.items():
            with self.subTest(words):
                architecture = net_with(lambda layer, extra=extra: setattr(layer, "extra", extra(layer)))
                self.falls_back(make_config(new_model(), architecture), words)

    def test_what_cannot_be_restored(self):
        counter = itertools.count()

        def only_on_meta(value):
            return lambda layer: layer.weight.is_meta and setattr(layer, "extra", value(layer))

        steps = {
            "layer.extra is the value 1, and was the value 0": lambda layer: setattr(layer, "extra", next(counter)),
            r"layer.extra\[0\] is left on the meta device": only_on_meta(lambda layer: (layer.weight * 2,)),
            "layer.extra is the value 1, and was absent": only_on_meta(lambda layer: 1),
            "calls tolist where": only_on_meta(lambda layer: layer.weight.tolist()),
            "does not call item": lambda layer: layer.weight.is_meta or layer._k_scale.item(),
            "layer.extra is absent": lambda layer: layer.weight.is_meta or setattr(layer, "extra", Helper(1)),
            "meta": lambda layer: layer.weight.numpy(),
        }
        for words, step in steps.items():
            with self.subTest(words):
                path = new_model()
                self.load(make_config(path, net_with(step)), PUBLISHED)
                config = make_config(path, net_with(step))
                model = self.falls_back(config, words)
                self.assertEqual(config.quant_config.done, ["layer"])
                self.assertEqual(config.compilation_config.static_forward_context, {"layer": model.layer})

    def test_a_failed_attach_keeps_what_an_earlier_model_registered(self):
        path = new_model()
        architecture = net_with(lambda layer: layer.weight.numpy())
        self.load(make_config(path, architecture), PUBLISHED)
        earlier = rotary("earlier")
        config = make_config(path, architecture, compilation_config__static_forward_context={"target": earlier})
        self.load(config, ORDINARY, in_new_process=False)
        self.assertIs(rotary("earlier"), earlier)
        self.assertEqual(list(config.compilation_config.static_forward_context), ["target", "layer"])


@unittest.skipUnless(VERSION == "new", "0.10.2 has none of these")
class LaterHooks(Case):
    def test_a_prefix_reaches_the_model_and_the_key(self):
        path = new_model()
        self.load(make_config(path), PUBLISHED)
        for words in (PUBLISHED, ATTACHED):
            self.assertEqual(self.load(make_config(path), words, prefix="draft.").layer.name, "draft.layer")

    def test_methods_that_opt_in_are_given_processed_weights(self):
        path = new_model()
        self.assert_shared_net(self.load(make_config(path, opts_in=True), PUBLISHED), path)
        hook = mock.Mock(wraps=stand_in.weights_already_processed)
        with mock.patch.object(sys.modules["vllm.model_executor.utils"], "weights_already_processed", hook):
            self.assert_shared_net(self.load(make_config(path, opts_in=True), ATTACHED), path)
        hook.assert_called_once()

    def test_resident_weights_are_counted_and_kept_until_the_load(self):
        path = new_model()
        large = net_with(lambda layer: setattr(layer, "large", Parameter(torch.zeros(2**17))))
        self.assertEqual(stoke_loader().get_external_weight_memory(make_config(path, large)), 0)
        self.load(make_config(path, large), PUBLISHED)
        gc.collect()
        before = arenas_mapped()
        counted = stoke_loader().get_external_weight_memory(make_config(path, large))
        self.assertEqual(arenas_mapped(), before + 1)
        self.load(make_config(path, large), ATTACHED)
        gc.collect()
        self.assertEqual(arenas_mapped(), before)
        self.assertAlmostEqual(counted, 2**20, delta=1024)
        self.assertEqual(stoke_loader().get_external_weight_memory(make_config(SOURCE / path.name)), 0)


unittest.main(argv=sys.argv[:1] + sys.argv[4:])
