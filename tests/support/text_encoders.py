"""Tiny random text encoders of each family, saved as `transformers` saves them."""

import json

import tokenizers
import torch
import transformers

from support.helpers import SPECIALS, WORDS

MARKS = ["<s>", "<pad>", "</s>", "<unk>"]


def _tokenizer(family):
    if family in ("bert", "distilbert"):
        vocabulary = {word: i for i, word in enumerate([*SPECIALS, *WORDS, *"<>/s"])}
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return kind(vocab=vocabulary)
    if family == "xlm-roberta":
        pieces = [*"▁w0123456789<>/smakpd", *(f"▁{word}" for word in WORDS[:30])]
        # SentencePiece's scores are float32, and `tokenizers` reads some back a little changed.
        scores = (-3 - 9 * torch.rand(len(pieces))).tolist()
        marked = [(mark, 0.0) for mark in MARKS]
        vocabulary = [*marked, *zip(pieces, scores, strict=True), ("<mask>", 0.0)]
        return transformers.XLMRobertaTokenizer(vocab=vocabulary)
    trained = tokenizers.ByteLevelBPETokenizer()
    texts = [" ".join(WORDS), *WORDS[:9]]
    trained.train_from_iterator(texts, 300, 1, False, [*MARKS, "<mask>"])
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return transformers.RobertaTokenizer(vocab=model["vocab"], merges=merges)


def write_text_encoder(folder, family, kind="AutoModelForMaskedLM", **settings):
    torch.manual_seed(0)
    tokenizer = _tokenizer(family)
    sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
    if family != "distilbert":
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 24, "layer_norm_eps": 1e-2}
        sizes |= {"type_vocab_size": 2 if family == "bert" else 1}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 130}
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    model = getattr(transformers, kind).from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(name.lower().endswith("norm.weight")), 0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)
