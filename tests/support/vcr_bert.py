"""A tiny BERT for VCR, and questions for it."""

import numpy as np
import torch

from support.helpers import TOKENIZER, WORDS
from vlfast.vcr.annotations import Question


def write_bert(folder, layers=3, positions=160, kind="BertModel"):
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=TOKENIZER.size,
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=positions,
        initializer_range=0.3,
    )
    model = getattr(transformers, kind)(config).eval()
    model.save_pretrained(folder)
    TOKENIZER.save(folder)
    return model


def random_questions(count=12, seed=0):
    """Images are interleaved, and question 0 has a rationale that must be cut."""
    rng = np.random.default_rng(seed)

    def sentences(number, longest):
        return [rng.choice(WORDS, rng.integers(2, longest)).tolist() for _ in range(number)]

    questions = []
    for n in range(count):
        texts = sentences(1, 9)[0], sentences(4, 9), sentences(4, 25)
        questions.append(Question(f"q-{n}", n % 5, [], *texts, *rng.integers(4, size=2).tolist()))
    questions[0].rationale_choices[1] = rng.choice(WORDS, 140).tolist()
    return questions
