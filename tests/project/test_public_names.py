"""What the first release's user docs show keeps working: Python names, recipes and flags."""

import pkgutil
import sys
from dataclasses import dataclass, fields

import pytest

import vlfast
from vlfast import shard
from vlfast.checkpoint.migration import method_in
from vlfast.engine.experiment import method_name
from vlfast.evaluate import Evaluation
from vlfast.methods import METHODS
from vlfast.recipes import RECIPES
from vlfast.visdial.settings import VisDialRecipe

NAMES = """
    _C:has_cuda analysis:compare analysis:intervals data.reader:Split engine.ranks:joined
    errors:InputError metrics:option_ranks metrics:round_metrics metrics:visdial_metrics
    models.model:Model ops.attention:attention ops.attention_kernel:dropout_mask
    ops.dispatch:kernels ops.plan:AttentionPlan vcr:find_new_tags vcr:load_model
    vcr.model:Model.score visdial:Ranker.from_checkpoint visdial:Ranker.rank
    visdial:Ranker.score_tokens visdial:Regions
    evaluate:main export:main report:main shard:main train:main
"""
CLASSES = """
    visdial.settings:VisDialRecipe vcr.settings:VcrRecipe vcr.bert.settings:BertRecipe
    pretrain.settings:CcRecipe pretrain.settings:VqaRecipe
"""
RECIPE_NAMES = """
    cc_pretrain r2c_answer r2c_cnn_answer r2c_cnn_rationale r2c_detbn_answer r2c_detbn_rationale
    r2c_rationale r2cpp_answer r2cpp_rationale tabvcr_answer tabvcr_base_answer
    tabvcr_base_rationale tabvcr_finetune_answer tabvcr_finetune_rationale tabvcr_rationale vcr_bert
    visdial_base visdial_dense visdial_dense_nsp visdial_fast visdial_text visdial_text_fast
    visdial_text_heads visdial_text_inconsistency visdial_text_nsp visdial_text_zero_shot
    vqa_pretrain
"""
TRAIN_FLAGS = """
    adam adapt attention batch_size cache_dir cache_gib class_predictor clip_norm context_length
    corrupt data dense_score dense_target device downsample dropout epochs gpus head head_lr
    heads_only hidden history_rounds horizon image_lr images inconsistency inconsistency_weight init
    kernels layer4_rate long_dialogs lr masks max_length max_regions max_rows max_steps min_lr
    mlp_width model_config most_masked new_tags nsp_weight object_dropout object_width objective
    options out patience precision region_mask_rate region_weight resident resnet resnet_weights
    save_minutes schedule seed select shared_encoder shuffle_window steps subtask tensorboard
    text_encoder text_lr_share token_mask_rate train_split trunk_norm val_dialogs val_items
    val_questions val_split validate_every warmup weight_decay word_weight workers
"""
EVALUATE_FLAGS = """
    cache_dir cache_gib checkpoint data dense device dialogs gpus kernels long_dialogs max_rows
    model_config new_tags out precision ranks recipe scores split subtask sweep text_encoder weights
    workers
"""
SHARD_FLAGS = {
    "visdial": """
        boxes dense
        detector devices dialogs feature-source features images out overwrite precision
        shortest-edge split text-encoder
    """,
    "vcr": """
        annotations
        answer-embeddings attribute-features average-detections bert detections detector device
        distinct-names feature-source images min-score new-tag-features no-new-tags object-vocab out
        overwrite rationale-embeddings relaxed-matching resnet-weights split store-images
        tag-pickles text-encoder
    """,
    "cc": """
        boxes captions
        detector devices feature-source features images out overwrite precision shortest-edge split
        text-encoder
    """,
    "vqa": """
        annotations
        answers boxes detector devices feature-source features hold-out images out overwrite
        precision questions shortest-edge split text-encoder
    """,
    "verify": "data split",
    "inspect": "data split",
}


@pytest.mark.parametrize("name", NAMES.split())
def test_python_names(name):
    assert pkgutil.resolve_name(f"vlfast.{name}") is not None


@pytest.mark.parametrize("name", CLASSES.split())
def test_recipe_classes_have_their_hooks(name):
    kind = pkgutil.resolve_name(f"vlfast.{name}")
    assert callable(kind.loss)
    assert callable(kind.change_model)


def test_recipes_and_their_flags():
    recipes = [getattr(vlfast.recipes, name)() for name in RECIPE_NAMES.split()]
    assert set(RECIPE_NAMES.split()) <= RECIPES.keys()
    assert {method_name(recipe) for recipe in recipes} <= METHODS.keys()
    assert set(TRAIN_FLAGS.split()) <= {field.name for one in recipes for field in fields(one)}
    assert set(EVALUATE_FLAGS.split()) <= {field.name for field in fields(Evaluation)}


@pytest.mark.parametrize("command", SHARD_FLAGS)
def test_sharding_flags(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shard", command, "--help"])
    monkeypatch.setattr("gc.set_threshold", lambda _: None)
    with pytest.raises(SystemExit):
        shard.main()
    shown = set(capsys.readouterr().out.replace(",", " ").split())
    assert {f"--{flag}" for flag in SHARD_FLAGS[command].split()} <= shown


def test_a_user_may_call_a_setting_method():
    @dataclass(frozen=True, kw_only=True)
    class Own(VisDialRecipe):
        method: str = "hinge"

    assert method_name(Own(**vars(RECIPES["visdial_fast"]()))) == "visdial"


@pytest.mark.parametrize(
    ("keys", "method"),
    [
        ("attention vocabulary_hash", "visdial"),
        ("cc vocabulary_hash", "cc"),
        ("vqa answers vocabulary_hash", "vqa"),
        ("adapted_to_vcr vocabulary_hash q_a", "vcr_bert"),
        ("qa_r", "vcr"),
        ("mrr r1", "visdial"),
        ("alignment", ""),
    ],
)
def test_files_that_name_no_method(keys, method):
    values = dict.fromkeys(keys.split(), 1)
    assert method_in(values) == method
    assert method_in(values | {"method": "other"}) == "other"
