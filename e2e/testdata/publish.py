"""Publish states of every layout to a real daemon, and attach to them.

The daemon has a model named m. Arguments go to unittest, and SEED replays the random states.
"""

import contextlib
import gc
import io
import itertools
import json
import os
import random
import unittest
import warnings
from unittest import mock

import stoke
import torch
from stoke._lease import Lease

NUMBERS = itertools.count()
DTYPES = [torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.float8_e4m3fn, torch.complex128]


def publish(tensors, **options):
    variant = f"v{next(NUMBERS)}"
    return variant, stoke.publish("m", tensors, variant, "cpu", **options)


def table(variant):
    """What the daemon has, and so what a client that knows no layouts sees."""
    with contextlib.closing(Lease(None, "/v1/attach", {"model": "m", "device": "cpu", "variant": variant})) as lease:
        return [(row["name"], row["dtype"], row["shape"]) for row in lease.arena["tensors"]]


def raw(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8).tolist()


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


def random_view(chance, memory):
    dtype = chance.choice(DTYPES)
    flat = memory.view(dtype)
    shape = [chance.choice([0, 1, 1, 2, 3, 4, 5]) for _ in range(chance.randrange(4))]
    stride = [chance.randrange(12) for _ in shape]
    if chance.random() < 0.4:
        stride = torch.empty(shape).stride()
    return flat.as_strided(shape, stride, chance.randrange(len(flat) - 160))


def random_state(chance):
    tensors = []
    for _ in range(chance.randint(1, 4)):
        memory = torch.frombuffer(bytearray(chance.randbytes(8192)), dtype=torch.uint8).clone()
        tensors += [random_view(chance, memory) for _ in range(chance.randint(1, 3))]
    tensors += chance.choices(tensors, k=chance.randrange(3))
    chance.shuffle(tensors)
    return {f"t{number}": tensor for number, tensor in enumerate(tensors)}


class Publish(unittest.TestCase):
    def assert_kept(self, got, want):
        self.assertEqual(list(got), list(want))
        for name, tensor in want.items():
            form = (got[name].dtype, got[name].shape, got[name].stride())
            self.assertEqual(form, (tensor.dtype, tensor.shape, tensor.stride()), name)
            self.assertEqual(raw(got[name]), raw(tensor), name)
        for a, b in itertools.combinations(want, 2):
            self.assertEqual(got[a] is got[b], want[a] is want[b], (a, b))
            if want[a].numel() == 0 or want[b].numel() == 0:
                continue
            shared = storage(want[a]) == storage(want[b])
            self.assertEqual(storage(got[a]) == storage(got[b]), shared, (a, b))
            if shared:
                self.assertEqual(got[a].data_ptr() - got[b].data_ptr(), want[a].data_ptr() - want[b].data_ptr())

    def round_trip(self, want):
        variant, published = publish(want)
        self.assert_kept(published, want)
        self.assert_kept(stoke.attach("m", "cpu", variant=variant), want)
        return variant, published

    def test_random_states(self):
        first = int(os.environ.get("SEED") or random.randrange(2**32))
        for seed in range(first, first + 200):
            with self.subTest(SEED=seed):
                self.round_trip(random_state(random.Random(seed)))

    def test_a_plain_state_is_a_plain_table(self):
        state = {"w": torch.ones(2, 3), "part": torch.arange(100)[7:9], "one": torch.tensor(1.0), "none": torch.ones(0)}
        variant, got = self.round_trip(state)
        want = [("w", "F32", [2, 3]), ("part", "I64", [2]), ("one", "F32", []), ("none", "F32", [0])]
        self.assertEqual(table(variant), want)
        self.assertIsNone(got.metadata)

    def test_an_older_client_does_not_find_a_strided_tensor(self):
        variant, _ = self.round_trip({"plain": torch.ones(3), "turned": torch.arange(6).view(2, 3).T})
        self.assertEqual([row[0] for row in table(variant) if not row[0].startswith(".stoke/")], ["plain"])

    def test_tied_tensors_are_stored_once(self):
        weight = torch.nn.Parameter(torch.rand(1000, 10))
        variant, _ = self.round_trip({"embed": weight, "head": weight})
        self.assertEqual([row[0] for row in table(variant)], ["embed", ".stoke/layout"])

    def test_only_the_covered_span_is_stored_with_its_alignment(self):
        large = torch.rand(1_000_000)
        variant, got = self.round_trip({"a": large[500_001:500_011], "b": large[500_004:500_024:2]})
        self.assertLess(table(variant)[0][2][0], 512)
        self.assertEqual(got["a"].data_ptr() % 256, 500_001 * 4 % 256)

    def test_metadata(self):
        for metadata in ({"scales": [0.1, 2**70], "ü": None}, [], 0, False, ""):
            variant, published = publish({"w": torch.ones(1)}, metadata=metadata)
            for state in (published, stoke.attach("m", "cpu", variant=variant)):
                self.assertEqual((list(state), repr(state.metadata)), (["w"], repr(metadata)))

    def test_a_view_keeps_the_arena_mapped(self):
        _, state = publish({"turned": torch.arange(6).view(2, 3).T})
        turned = state["turned"]
        del state
        gc.collect()
        self.assertEqual(turned.tolist(), [[0, 3], [1, 4], [2, 5]])

    def test_a_state_can_be_saved_and_loaded(self):
        _, state = publish({"a": torch.ones(2), "b": torch.arange(3)}, metadata=1)
        file = io.BytesIO()
        torch.save(state, file)
        file.seek(0)
        self.assert_kept(torch.load(file, weights_only=True), state)

    def test_what_cannot_be_kept_is_refused(self):
        class Wrapper(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                raise AssertionError(func)

        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cases = {
                "layout": torch.eye(2).to_sparse(),
                "meta": torch.ones(2, device="meta"),
                "no data": torch.nn.UninitializedParameter(),
                "resolve_conj": torch.ones(2, dtype=torch.complex64).conj(),
                "resolve_neg": torch.ones(2, dtype=torch.complex64).conj().imag,
                "scale": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
                "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
                "Wrapper": torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
                "freed": freed,
                "metadata=": 1.5,
            }
        for word, tensor in cases.items():
            with self.subTest(word), self.assertRaisesRegex(ValueError, f"odd.*{word}"):
                publish({"odd": tensor})
        for name in (".stoke/layout", 7):
            with self.subTest(name), self.assertRaisesRegex(ValueError, "name"):
                publish({name: torch.ones(1)})
        for metadata in ({1: 2}, (1, 2), float("nan"), torch.ones(1)):
            with self.subTest(metadata), self.assertRaisesRegex(ValueError, "metadata"):
                publish({"w": torch.ones(1)}, metadata=metadata)

    def attach_to_layout(self, text):
        """Publishes 16 bytes and any layout, as another program could."""
        entries = {}
        for name, data in (("bytes", bytes(range(16))), (".stoke/layout", text.encode())):
            entries[name] = stoke._layout.Entry("U8", [len(data)], torch.tensor(list(data), dtype=torch.uint8))
        with mock.patch("stoke._layout.pack", return_value=entries), mock.patch("stoke._layout.unpack"):
            variant, _ = publish({})
        return stoke.attach("m", "cpu", variant=variant)

    def test_a_damaged_layout_is_refused(self):
        def layout(place, version=1):
            return json.dumps({"version": version, "metadata": None, "tensors": {"w": place}})

        good = {"entry": "bytes", "dtype": "int16", "offset": 1, "shape": [4], "stride": [2]}
        self.assertEqual(self.attach_to_layout(layout(good))["w"].tolist(), [0x0302, 0x0706, 0x0B0A, 0x0F0E])
        changes = [
            {"offset": 2}, {"offset": -1}, {"offset": 0.5}, {"shape": [5]}, {"shape": [2, 2]}, {"shape": 4},
            {"stride": [-1]}, {"stride": [2**63]}, {"shape": [2**62, 2**62], "stride": [0, 0]},
            {"dtype": "int32"}, {"dtype": "load"}, {"dtype": "qint8"}, {"entry": "other"},
        ]  # fmt: skip
        texts = ["{", "[]", "[" * 100_000, layout(None), layout(3), layout({"alias": "w"})]
        for text in texts + [layout(good | change) for change in changes]:
            with self.subTest(text[:200]), self.assertRaisesRegex(stoke.StokeError, "damaged"):
                self.attach_to_layout(text)
        with self.assertRaisesRegex(stoke.StokeError, "upgrade"):
            self.attach_to_layout(layout(good, version=2))


unittest.main()
