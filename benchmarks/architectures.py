"""Tiny versions of transformers' architectures, trained by a correct loop: `curry check architectures.py NAME`.

With no name, checks each in turn; none may raise an error or a warning.
"""

import json
import subprocess
import sys
import tempfile

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "pad_token_id": 0,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
VISION = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "image_size": 16,
    "patch_size": 4,
}
SEQ2SEQ = {
    "vocab_size": 64,
    "d_model": 32,
    "decoder_start_token_id": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
WAVES = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
ARCHITECTURES = {
    "GPT2LMHeadModel": ("causal", TEXT),
    "LlamaForCausalLM": ("causal", DECODER),
    "Gemma2ForCausalLM": ("causal", DECODER),
    "MambaForCausalLM": ("causal", TEXT),
    "MixtralForCausalLM": ("causal", DECODER | {"output_router_logits": True}),
    "Qwen2MoeForCausalLM": (
        "causal",
        DECODER | {"num_experts": 16, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "BertForMaskedLM": ("masked", TEXT),
    "DebertaV2ForSequenceClassification": ("label", TEXT | {"pooler_hidden_size": 32}),
    "T5ForConditionalGeneration": (
        "seq2seq",
        {
            "vocab_size": 64,
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "BartForConditionalGeneration": ("seq2seq", SEQ2SEQ),
    "ViTForImageClassification": ("image", VISION),
    "ViTMAEForPreTraining": (
        "pixels",
        VISION | {"decoder_hidden_size": 32, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 48},
    ),
    "SwinForImageClassification": (
        "image",
        {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "ResNetForImageClassification": ("image", {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1]}),
    "Wav2Vec2ForCTC": ("waves", TEXT | WAVES),
    "WhisperForConditionalGeneration": ("speech", SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 12}),
    "CLIPModel": ("pairs", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16}),
}


def batch_for(task):
    import torch

    ids, other = torch.randint(3, 64, (2, 8, 12))
    images, classes = torch.randn(8, 3, 16, 16), torch.randint(2, (8,))
    hidden = torch.rand(8, 12) < 0.25
    return {
        "causal": {"input_ids": ids, "labels": ids},
        "masked": {"input_ids": ids.masked_fill(hidden, 2), "labels": ids.masked_fill(~hidden, -100)},
        "label": {"input_ids": ids, "labels": classes},
        "seq2seq": {"input_ids": other, "labels": ids},
        "image": {"pixel_values": images, "labels": classes},
        "pixels": {"pixel_values": images},
        "waves": {"input_values": torch.randn(8, 600), "labels": ids},
        "speech": {"input_features": torch.randn(8, 8, 24), "labels": ids},
        "pairs": {"input_ids": ids, "pixel_values": images, "return_loss": True},
    }[task]


def train(name):
    import torch
    import transformers

    torch.manual_seed(0)
    task, sizes = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**sizes)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(40):
        model(**batch_for(task)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    quiet = 0
    for name in ARCHITECTURES:
        with tempfile.NamedTemporaryFile() as file:
            done = subprocess.run(
                [sys.executable, "-m", "curry_train", "check", "--json", file.name, __file__, name], capture_output=True
            )
            report = json.load(file)
        alarms = [f"{f['code']}: {f['message']}" for f in report["findings"] if f["severity"] != "note"]
        quiet += not (alarms or done.returncode)
        passed = sum(check["status"] == "passed" for check in report["checks"])
        print(f"{name:36} exit {done.returncode}, {passed} checks passed", *alarms, flush=True)
    print(f"{quiet} of {len(ARCHITECTURES)} quiet")


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
