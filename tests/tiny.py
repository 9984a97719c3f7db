"""Tiny random models and tokenizers, built in memory so that no test needs a download.

The shapes are uneven on purpose: 3 layers, 6 query heads over 2 or 3 KV heads, an odd FFN width, more
embedding rows than tokens, and dropout in the config. Code that assumes round numbers fails on them.
"""

import copy
import string

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BOS, START, EOS = "<|bos|>", "<|im_start|>", "<|im_end|>"
BOS_ID, START_ID, EOS_ID = 0, 1, 2
MERGES = [
    tuple(pair.split())
    for pair in ["a b", "t h", "th e", "Ġ the", "i n", "e r", "a n", "o n", "Ġ a", "s t", "o u"]
]
TOKENS = 3 + 256 + len(MERGES)
EMBEDDING_ROWS = TOKENS + 7

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_COMMON = {
    "vocab_size": EMBEDDING_ROWS,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
    "pad_token_id": EOS_ID,
}
_GATED = {"intermediate_size": 37, "attention_dropout": 0.1}
_GEMMA = dict(_GATED, head_dim=12, tie_word_embeddings=True)
_WINDOWED = dict(_GEMMA, sliding_window=8, query_pre_attn_scalar=10)
_DELTA = {
    **{"num_key_value_heads": 2, "head_dim": 16, "linear_key_head_dim": 6, "linear_value_head_dim": 4},
    **{"linear_num_key_heads": 5, "linear_num_value_heads": 10},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 9,
}
_CORRECTED = dict(
    _GATED,
    n_routed_experts=6,
    num_experts_per_tok=2,
    moe_intermediate_size=20,
    n_group=2,
    topk_group=1,
    first_k_dense_replace=1,
    routed_scaling_factor=1.5,
)
_LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 11,
    "kv_lora_rank": 10,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 0.8,
}
_FAMILIES = {
    "llama": dict(_GATED, num_key_value_heads=3),
    "mistral": dict(_GATED, num_key_value_heads=2, sliding_window=8),
    "qwen2": dict(_GATED, num_key_value_heads=2, tie_word_embeddings=True),
    "qwen3": dict(_GATED, num_key_value_heads=3, head_dim=12),
    "seed_oss": dict(_GATED, num_key_value_heads=3, head_dim=12),
    "gemma": dict(_GEMMA, num_key_value_heads=2),
    "gemma2": dict(_WINDOWED, num_key_value_heads=3, attn_logit_softcapping=5.0, final_logit_softcapping=3.0),
    "gemma3_text": dict(
        _WINDOWED,
        num_key_value_heads=2,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "gpt2": {"n_inner": 37, "attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
    "gpt_neox": {"intermediate_size": 37, "attention_dropout": 0.1, "hidden_dropout": 0.1},
    "qwen3_moe": dict(
        _GATED,
        num_key_value_heads=3,
        head_dim=12,
        num_experts=5,
        num_experts_per_tok=2,
        moe_intermediate_size=20,
    ),
    # Experts run as grouped matrix products, whose rows must be a multiple of 16 bytes.
    "mixtral": dict(
        _GATED, num_key_value_heads=2, num_local_experts=5, num_experts_per_tok=2, intermediate_size=20
    ),
    "qwen3_next": _DELTA | _QWEN_EXPERTS | {"intermediate_size": 37, "mlp_only_layers": [1]},
    "qwen3_5": _DELTA | _GATED,
    "qwen3_5_moe": _DELTA | _QWEN_EXPERTS,
    "deepseek_v3": _LATENT | _CORRECTED | {"rope_parameters": _YARN},
    "glm4_moe_lite": _LATENT | _CORRECTED | {"q_lora_rank": None, "v_head_dim": 16},
    "glm4_moe": dict(_CORRECTED, num_key_value_heads=2, head_dim=12, use_qk_norm=True, attention_bias=True),
    "gpt_oss": {
        "num_key_value_heads": 2,
        "head_dim": 12,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 20,
        "sliding_window": 8,
        "swiglu_limit": 0.7,
    },
    "nemotron_h": dict(
        _CORRECTED,
        num_key_value_heads=2,
        head_dim=12,
        hybrid_override_pattern="M-*EM",
        num_hidden_layers=5,
        n_groups=5,
        mamba_num_heads=10,
        mamba_head_dim=4,
        ssm_state_size=6,
        chunk_size=8,
        moe_latent_size=16,
        moe_shared_expert_intermediate_size=9,
    ),
    "gemma3": dict(
        _WINDOWED, num_key_value_heads=2, layer_types=["sliding_attention"] * 2 + ["full_attention"]
    ),
    "granite": dict(
        _GATED,
        num_key_value_heads=2,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        attention_multiplier=0.2,
        logits_scaling=2.0,
    ),
    "olmo2": dict(_GATED, num_key_value_heads=6),
    "olmo3": dict(
        _GATED,
        num_key_value_heads=2,
        sliding_window=8,
        layer_types=["sliding_attention"] * 2 + ["full_attention"],
    ),
    "phi3": dict(_GATED, num_key_value_heads=2),
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 48,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
VISION = {
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
    "gemma3": {
        "num_hidden_layers": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 2,
    },
}
FAMILIES = tuple(_FAMILIES)


def tokenizer(bos=False, chat=True):
    """A byte-level BPE of TOKENS tokens. Pad, EOS and the template's end of turn are one token.

    With `bos`, both the post-processor and the template add a BOS, as Llama 3's do.
    """
    pieces = [BOS, START, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([BOS, START, EOS])
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, BOS_ID)])
    result = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS, pad_token=EOS
    )
    if chat:
        result.chat_template = ("{{ bos_token }}" if bos else "") + CHAT_TEMPLATE
    return result


def config(family, **overrides):
    """The config of a tiny model of one of FAMILIES."""
    values = copy.deepcopy({**_COMMON, **_FAMILIES[family], **overrides})
    if family in VISION:
        values = {"text_config": values, "vision_config": dict(VISION[family])}
    return transformers.AutoConfig.for_model(family, **values)


def save_model(path, family="llama", seed=0, labels=None, **overrides):
    """Save a causal LM, or a sequence classifier with `labels` outputs, with its tokenizer."""
    if labels is None:
        auto = (
            transformers.AutoModelForImageTextToText
            if family in VISION
            else transformers.AutoModelForCausalLM
        )
        model = _random(auto, config(family, **overrides), seed)
    else:
        classifier = config(family, num_labels=labels, **overrides)
        model = _random(transformers.AutoModelForSequenceClassification, classifier, seed)
    model.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


def save_encoder_classifier(path):
    """Save a two-label DistilBERT with a WordPiece tokenizer of its own."""
    letters = string.ascii_lowercase + string.digits
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = [*specials, *letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    backend = Tokenizer(models.WordPiece({p: index for index, p in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_max_length=64,
    ).save_pretrained(path)
    encoder = transformers.DistilBertConfig(
        vocab_size=len(pieces),
        dim=24,
        n_layers=2,
        n_heads=3,
        hidden_dim=37,
        max_position_embeddings=64,
        initializer_range=0.3,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
        label2id={"NEGATIVE": 0, "POSITIVE": 1},
    )
    _random(transformers.AutoModelForSequenceClassification, encoder, seed=0).save_pretrained(path)
    return str(path)


def _random(auto_class, model_config, seed):
    """A model whose norms and biases are random too: at 1 and 0 they would hide a misplaced one."""
    import torch

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(model_config)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if (
                "inv_freq" not in name
                and (tensor.ndim == 1 or name.endswith("bias"))
                and tensor.is_floating_point()
            ):
                tensor.add_(0.1 * torch.randn_like(tensor))
            if name.endswith("A_log"):  # so that a state lasts
                tensor.sub_(4)
    return model
