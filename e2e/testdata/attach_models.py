"""Hold build_model against from_pretrained, on small models with random weights.

The arguments are the daemon's source folder, its mount and the binary. Any others go to unittest.
"""

import contextlib
import ctypes
import errno
import json
import mmap
import subprocess
import sys
import unittest
import warnings
from pathlib import Path
from unittest import mock

import diffusers
import peft
import stoke
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

SOURCE, MOUNT, BINARY = map(Path, sys.argv[1:4])
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 50, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
PROMPT = {"input_ids": torch.arange(3, 9).unsqueeze(0)}


def save(name, model, **options):
    model.save_pretrained(SOURCE / name, **options)


def llama(**options):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, **options))


def edit_json(file, **changes):
    path = SOURCE / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(file, change):
    save_file(change(load_file(SOURCE / file)), SOURCE / file, metadata={"format": "pt"})


def without(state, *names):
    assert set(names) <= set(state)
    return {name: tensor for name, tensor in state.items() if name not in names}


def attach(name, **options):
    """Attaches with read-only pages, so that a write faults as it would on a GPU."""
    state = stoke.attach(name, "cpu", **options)
    tensors = [tensor for tensor in state.values() if tensor.numel()]
    start = min(tensor.data_ptr() for tensor in tensors) // mmap.PAGESIZE * mmap.PAGESIZE
    end = max(tensor.data_ptr() + tensor.nbytes for tensor in tensors)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ) == 0
    return state


def copied(model, state):
    addresses = {tensor.data_ptr() for tensor in state.values()}
    return [name for name, parameter in model.named_parameters() if parameter.data_ptr() not in addresses]


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def setUpModule():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for library in (tf, diffusers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    save("llama", llama(), max_shard_size="8KB")
    edit_json("llama/generation_config.json", eos_token_id=[2, 7], repetition_penalty=1.3)


class Case(unittest.TestCase):
    maxDiff = None

    def assert_same_module(self, got, want):
        self.assertIs(type(got), type(want))
        self.assertFalse(any(module.training for module in got.modules()))
        torch.testing.assert_close(tensors_of(got), tensors_of(want), rtol=0, atol=0)

    @contextlib.contextmanager
    def warns_once(self, words):
        """unittest's own check would import every lazy module of transformers."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        self.assertEqual([warning.filename for warning in caught if words in str(warning.message)], [__file__])

    def refuses(self, words, *args, **kwargs):
        with self.assertRaises(ValueError) as caught:
            stoke.build_model(*args, **kwargs)
        for word in words:
            self.assertIn(word, str(caught.exception))
        self.assertNotIn("\n", str(caught.exception))


class Transformers(Case):
    def check(self, name, kind, inputs=PROMPT, copies=None, **kwargs):
        """Builds a model, and compares it. Only parameters with `copies` in their name may be copies."""
        state = attach(name)
        got = stoke.build_model(MOUNT / name, state, **kwargs)
        want = kind.from_pretrained(SOURCE / name, **kwargs)
        self.assert_same_module(got, want)
        self.assertEqual(got.config.to_json_string(), want.config.to_json_string())
        self.assertEqual(got.config._attn_implementation, want.config._attn_implementation)
        if want.can_generate():
            self.assertEqual(got.generation_config.to_diff_dict(), want.generation_config.to_diff_dict())
        self.assertEqual([got.name_or_path, got.config.name_or_path], [str(MOUNT / name)] * 2)
        with torch.no_grad():
            self.assertTrue(torch.equal(got(**inputs)[0], want(**inputs)[0]))
        self.assertEqual([name for name in copied(got, state) if copies is None or copies not in name], [])
        return got

    def test_two_end_tokens(self):
        model = self.check("llama", tf.LlamaForCausalLM)
        self.assertEqual(model.generation_config.eos_token_id, [2, 7])

    def test_generation_stops_at_the_second_end_token(self):
        model = llama().eval()
        first = model.generate(**PROMPT, max_new_tokens=1)[0, -1].item()
        self.assertNotEqual(first, 2)
        model.generation_config.eos_token_id = [2, first]
        save("stops", model)
        built = stoke.build_model(MOUNT / "stops", attach("stops"))
        self.assertEqual(built.generate(**PROMPT, max_new_tokens=5)[0, 6:].tolist(), [first])

    def test_generation_settings_in_an_old_config(self):
        save("old", llama())
        (SOURCE / "old/generation_config.json").unlink()
        edit_json("old/config.json", num_beams=3)
        self.assertEqual(self.check("old", tf.LlamaForCausalLM).generation_config.num_beams, 3)

    def test_a_generation_config_that_cannot_be_read(self):
        failing = mock.patch.object(tf.GenerationConfig, "_dict_from_json_file", side_effect=OSError(errno.EIO, "EIO"))
        with failing, self.assertRaisesRegex(OSError, "EIO"):
            stoke.build_model(MOUNT / "llama", attach("llama"))

    def test_a_config_object(self):
        state = attach("llama")
        read = stoke.build_model(config=tf.AutoConfig.from_pretrained(MOUNT / "llama"), state=state)
        self.assertEqual(read.generation_config.eos_token_id, [2, 7])
        made = stoke.build_model(tf.LlamaConfig(**TEXT, architectures=["LlamaForCausalLM"]), state)
        self.assert_same_module(made, read)
        self.refuses(["architectures="], tf.LlamaConfig(**TEXT), state)

    def test_arguments_reach_transformers(self):
        self.check("llama", tf.LlamaForCausalLM, attn_implementation="eager", rms_norm_eps=0.5, device_map="cpu")
        self.check("llama", tf.LlamaForCausalLM, eos_token_id=9, use_cache=False, trust_remote_code=True)
        self.check("llama", tf.LlamaForCausalLM, generation_config=tf.GenerationConfig(max_new_tokens=3))
        with self.assertRaisesRegex(TypeError, "no_such_option"):
            stoke.build_model(MOUNT / "llama", attach("llama"), no_such_option=1)

    def test_a_dtype_argument(self):
        for option in ({"dtype": torch.bfloat16}, {"dtype": "bfloat16"}, {"torch_dtype": torch.bfloat16}):
            self.assertEqual(self.check("llama", tf.LlamaForCausalLM, copies="", **option).dtype, torch.bfloat16)

    def test_a_config_with_another_dtype(self):
        save("half", llama().bfloat16())
        edit_json("half/config.json", dtype="float32")
        with self.warns_once("dtype=torch.bfloat16"):
            self.check("half", tf.LlamaForCausalLM, copies="")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            self.check("half", tf.LlamaForCausalLM, dtype=torch.bfloat16)

    def test_a_config_with_no_dtype(self):
        model = llama().bfloat16()
        model.model.embed_tokens.float()
        save("mixed", model)
        edit_json("mixed/config.json", dtype=None)
        self.check("mixed", tf.LlamaForCausalLM, copies="embed_tokens")

    def test_tied_embeddings(self):
        save("tied", llama(tie_word_embeddings=True))
        model = self.check("tied", tf.LlamaForCausalLM)
        self.assertIs(model.lm_head.weight, model.model.embed_tokens.weight)
        self.refuses(["embed_tokens"], MOUNT / "tied", without(attach("tied"), "model.embed_tokens.weight"))

    def test_a_base_model_and_a_head(self):
        save("base", llama().model)
        self.check("base", tf.LlamaModel)
        self.check("llama", tf.LlamaModel, architectures=["LlamaModel"])
        self.refuses(["lm_head.weight"], MOUNT / "base", attach("base"), architectures=["LlamaForCausalLM"])

    def test_an_encoder(self):
        save("bert", tf.BertForMaskedLM(tf.BertConfig(**TEXT, hidden_dropout_prob=0.5)))
        self.check("bert", tf.BertForMaskedLM, copies="predictions.bias")  # Tying pads it.
        self.check("bert", tf.BertModel, architectures=["BertModel"], add_pooling_layer=False)

    def test_an_encoder_with_dense_layers(self):
        save("sentences", tf.BertModel(tf.BertConfig(**TEXT)))
        modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
        for i in (2, 3):
            (SOURCE / f"sentences/{i}_Dense").mkdir()
            save_file({"linear.weight": torch.rand(16, 16)}, SOURCE / f"sentences/{i}_Dense/model.safetensors")
            modules.append(
                {"idx": i, "name": str(i), "path": f"{i}_Dense", "type": "sentence_transformers.models.Dense"}
            )
        (SOURCE / "sentences/modules.json").write_text(json.dumps(modules))
        self.check("sentences", tf.BertModel)
        top = load_file(SOURCE / "sentences/model.safetensors")
        torch.testing.assert_close(attach("sentences", component=""), top, rtol=0, atol=0)

    def test_an_encoder_and_decoder(self):
        config = tf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
        save("t5", tf.T5ForConditionalGeneration(config))
        inputs = PROMPT | {"decoder_input_ids": PROMPT["input_ids"]}
        self.check("t5", tf.T5ForConditionalGeneration, inputs)
        self.check("t5", tf.T5ForConditionalGeneration, inputs, copies="", dtype=torch.float16)

    def test_experts_that_transformers_fuses(self):
        config = tf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=3)
        save("moe", tf.MixtralForCausalLM(config))
        self.check("moe", tf.MixtralForCausalLM, copies="experts")
        expert = "model.layers.1.block_sparse_moe.experts.2"
        self.refuses(["layers.1.mlp.experts.down_proj"], MOUNT / "moe", without(attach("moe"), f"{expert}.w2.weight"))
        with self.assertRaisesRegex(RuntimeError, "conversion"):
            stoke.build_model(MOUNT / "moe", without(attach("moe"), f"{expert}.w1.weight"))

    def test_a_vision_model_whose_keys_transformers_renames(self):
        vision = tf.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4)
        config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=49)
        save("llava", tf.LlavaForConditionalGeneration(config))
        inputs = {"input_ids": torch.tensor([[49, 49, 49, 49, 5]]), "pixel_values": torch.rand(1, 3, 8, 8)}
        model = self.check("llava", tf.LlavaForConditionalGeneration, inputs)
        self.assertNotEqual(set(model.state_dict()), set(attach("llava")))

    def test_a_model_with_its_own_code(self):
        save("custom", llama())
        (SOURCE / "custom/own.py").write_text(
            "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
        )
        (SOURCE / "custom/custom_generate").mkdir()
        (SOURCE / "custom/custom_generate/generate.py").write_text("def generate(model): return type(model)\n")
        edit_json("custom/config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
        state = attach("custom")
        self.refuses(["Own", "trust_remote_code=True"], MOUNT / "custom", state)
        got = stoke.build_model(MOUNT / "custom", state, trust_remote_code=True)
        want = tf.AutoModelForCausalLM.from_pretrained(MOUNT / "custom", trust_remote_code=True)
        self.assert_same_module(got, want)
        self.assertIs(got.generate(), want.generate())

    def test_missing_tensors(self):
        names = ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"]
        state = without(attach("llama"), *names)
        self.refuses(names, MOUNT / "llama", state)
        self.refuses(names, MOUNT / "llama", state, ignore_mismatched_sizes=True, output_loading_info=True)
        self.refuses(["no tensors"], MOUNT / "llama", {})

    def test_unexpected_tensors(self):
        save("extra", llama())
        edit_tensors("extra/model.safetensors", lambda state: state | {"stray": torch.ones(9999, dtype=torch.int8)})
        self.check("extra", tf.LlamaForCausalLM)
        _, report = stoke.build_model(MOUNT / "extra", attach("extra"), output_loading_info=True)
        self.assertEqual(set(report["unexpected_keys"]), {"stray"})

    def test_a_wrong_shape(self):
        state = attach("llama") | {"lm_head.weight": torch.ones(7, 16)}
        self.refuses(["lm_head.weight is [7, 16], not [50, 16]"], MOUNT / "llama", state)
        model = stoke.build_model(MOUNT / "llama", state, ignore_mismatched_sizes=True)
        self.assertEqual(model.lm_head.weight.shape, (50, 16))

    def test_a_rank(self):
        self.refuses(["lm_head.weight is [25, 16]", "ranks"], MOUNT / "llama", attach("llama", rank=1, ranks=2))

    def test_a_quantised_model_and_a_rank_of_it(self):
        def in_fp8(state):
            for name in [name for name in state if "_proj" in name]:
                state[f"{name}_scale_inv"] = torch.full([size // 4 for size in state[name].shape], 0.5)
                state[name] = state[name].to(torch.float8_e4m3fn)
            return state

        save("fp8", llama())
        edit_tensors("fp8/model.safetensors", in_fp8)
        edit_json("fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
        self.check("fp8", tf.LlamaForCausalLM, copies="_proj")
        self.refuses(["lm_head.weight is [25, 16]", "ranks"], MOUNT / "fp8", attach("fp8", rank=1, ranks=2))

    def test_an_adapter(self):
        adapted = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
        save("lora", adapted)
        save("both", llama())
        save("both", adapted)
        state = attach("lora/adapter_model.safetensors")
        self.refuses(["lm_head.weight", "adapter"], MOUNT / "llama", state)
        self.refuses(["adapter", "base model"], MOUNT / "lora", state)
        self.refuses(["adapter", "base model"], MOUNT / "both", attach("both/model.safetensors"))

    def test_a_gpu_is_not_asked_for_the_models_size_again(self):
        """PyTorch's fake tensors claim to be on a GPU, and have no memory."""
        shapes = {name: tensor.shape for name, tensor in attach("llama").items()}
        size = sum(shape.numel() * 4 for shape in shapes.values())
        allocations, empty = [], torch.empty

        def counted_empty(*args, **kwargs):
            tensor = empty(*args, **kwargs)
            if tensor.is_cuda:
                allocations.append(tensor.numel() * tensor.element_size())
            return tensor

        gpu = {"mem_get_info": lambda _: (1 << 36, 1 << 36), "memory_reserved": int, "memory_allocated": int}
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            mock.patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"),  # The mode is this thread's.
            mock.patch.multiple(torch.cuda, **gpu),
            # A build without CUDA cannot do these even to a fake. The only index is tensor[...].
            mock.patch.object(FakeTensor, "__getitem__", lambda tensor, _: tensor),
            mock.patch.object(FakeTensor, "copy_", lambda tensor, _: tensor),
        ):
            state = {name: torch.empty(shape, device="cuda:0") for name, shape in shapes.items()}
            with mock.patch("torch.empty", counted_empty):
                model = stoke.build_model(MOUNT / "llama", state)
                self.assertEqual(allocations, [])
                self.assertEqual({str(tensor.device) for tensor in tensors_of(model).values()}, {"cuda:0"})
                stoke.build_model(MOUNT / "llama", state, device_map="cuda:0")
                self.assertEqual(allocations, [])
                # Other loads still reserve their memory, and the count sees it.
                tf.LlamaForCausalLM.from_pretrained(None, config=model.config, state_dict=state, device_map="cuda:0")
                self.assertEqual(allocations, [size])


def pipeline():
    """The shape of SDXL, whose two text encoders have the same tensor names."""
    text = tf.CLIPTextConfig(**TEXT, projection_dim=16)
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
    unet = diffusers.UNet2DConditionModel(
        **blocks,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
    )
    vae = diffusers.AutoencoderKL(
        **blocks, down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2
    )
    words = ["<|startoftext|>", "!", "<|endoftext|>", "a</w>", "b</w>"]
    tokenizer = tf.CLIPTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[], model_max_length=8)
    return diffusers.StableDiffusionXLPipeline(
        vae=vae,
        unet=unet,
        text_encoder=tf.CLIPTextModel(text),
        text_encoder_2=tf.CLIPTextModelWithProjection(text),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
    )


def draw(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe("a b", num_inference_steps=2, output_type="pt", generator=torch.manual_seed(1)).images


class Pipelines(Case):
    @classmethod
    def setUpClass(cls):
        cls.pipe = pipeline()
        save("sdxl", cls.pipe)

        def as_published(state):
            return {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in state.items()}

        edit_tensors("sdxl/text_encoder/model.safetensors", as_published)

    def test_two_text_encoders(self):
        subprocess.run([BINARY, "pull", "sdxl", "--to", "memory"], check=True, stdout=subprocess.DEVNULL)
        want = {
            f"{file.parent.name}/{name}": tensor
            for file in SOURCE.glob("sdxl/*/*.safetensors")
            for name, tensor in load_file(file).items()
        }
        torch.testing.assert_close(attach("sdxl"), want, rtol=0, atol=0)

        local = diffusers.DiffusionPipeline.from_pretrained(SOURCE / "sdxl")
        parts = {}
        for name in ("text_encoder", "text_encoder_2", "unet", "vae"):
            state = attach("sdxl", component=name)
            parts[name] = stoke.build_model(MOUNT / "sdxl", state, subfolder=name)
            self.assert_same_module(parts[name], getattr(local, name))
            self.assertEqual(copied(parts[name], state), [])
        image = draw(diffusers.DiffusionPipeline.from_pretrained(MOUNT / "sdxl", **parts))
        self.assertTrue(torch.equal(image, draw(local)))
        self.assertGreater(image.std(), 0)

    def test_a_pipeline_that_shares_no_name_keeps_its_names(self):
        save("plain", diffusers.LDMPipeline(self.pipe.vae, self.pipe.unet, diffusers.DDIMScheduler()))
        unet = load_file(SOURCE / "plain/unet/diffusion_pytorch_model.safetensors")
        vae = load_file(SOURCE / "plain/vqvae/diffusion_pytorch_model.safetensors")
        torch.testing.assert_close(attach("plain"), unet | vae, rtol=0, atol=0)
        torch.testing.assert_close(attach("plain", component="unet"), unet, rtol=0, atol=0)

    def test_the_wrong_component(self):
        with self.assertRaisesRegex(stoke.StokeError, "'text_encoder_2', 'unet', 'vae'") as caught:
            stoke.attach("sdxl", "cpu", component="transformer")
        self.assertEqual(caught.exception.status, 404)
        self.refuses(["subfolder="], MOUNT / "sdxl", attach("sdxl"))
        self.refuses(["component="], MOUNT / "sdxl/text_encoder", attach("sdxl"))
        self.refuses(
            ["conv_in.weight"], MOUNT / "sdxl/unet", without(attach("sdxl", component="unet"), "conv_in.weight")
        )
        state = attach("sdxl", component="unet") | {"conv_in.bias": torch.ones(3)}
        self.refuses(["conv_in.bias is [3], not [8]"], MOUNT / "sdxl/unet", state)

    def test_a_vae_in_half_precision_with_old_names(self):
        def as_of_old(state):
            for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
                state = {name.replace(new, old): tensor for name, tensor in state.items()}
            return {name: tensor.half() for name, tensor in state.items()}

        save("vae", self.pipe.vae)
        edit_tensors("vae/diffusion_pytorch_model.safetensors", as_of_old)
        state = attach("vae")
        with self.warns_once("dtype=torch.float16"):
            full = stoke.build_model(MOUNT / "vae", state, scaling_factor=2.0)
        self.assert_same_module(full, diffusers.AutoencoderKL.from_pretrained(SOURCE / "vae"))
        self.assertEqual(full.config.scaling_factor, 2.0)
        want = diffusers.AutoencoderKL.from_pretrained(SOURCE / "vae", torch_dtype=torch.float16)
        for option in ("dtype", "torch_dtype"):
            half = stoke.build_model(MOUNT / "vae", state, **{option: torch.float16})
            self.assert_same_module(half, want)
            self.assertEqual(copied(half, state), [])
        self.refuses(["device_map"], MOUNT / "vae", state, device_map="auto")
        with self.assertRaisesRegex(TypeError, "torch.dtype"):
            stoke.build_model(MOUNT / "vae", state, dtype="auto")

    def test_layers_that_diffusers_keeps_in_full_precision(self):
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
        save("wan", diffusers.WanTransformer3DModel(**sizes, num_layers=1, rope_max_seq_len=8))
        got = stoke.build_model(MOUNT / "wan", attach("wan"), dtype=torch.bfloat16)
        want = diffusers.WanTransformer3DModel.from_pretrained(SOURCE / "wan", torch_dtype=torch.bfloat16)
        self.assert_same_module(got, want)
        self.assertEqual({parameter.dtype for parameter in got.parameters()}, {torch.bfloat16, torch.float32})


unittest.main(argv=sys.argv[:1] + sys.argv[4:])
