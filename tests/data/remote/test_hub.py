"""Models by name, from a hub on loopback that cannot be reached."""

import os
import socket
import subprocess
import sys

import pytest
import transformers
from support.doc_files import write_hub

from vlfast.errors import InputError
from vlfast.models.checkpoint import load_text_encoder

LOAD = """
import sys, time
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.errors import InputError
from vlfast.models.checkpoint import load_text_encoder
from vlfast.vcr.cnn.weights import load_resnet
from vlfast.vision.network import load_network

time.sleep = lambda seconds: sys.exit("The hub's client waits to try again.")
for load, name in {
    Tokenizer.load: "google-bert/bert-base-uncased",
    load_text_encoder: "google-bert/bert-base-uncased",
    load_network: "facebook/detr-resnet-50",
    load_resnet: "timm/resnet50.tv_in1k",
}.items():
    load(name)
    try:
        load("not/cached")
    except InputError as error:
        print(error)
"""


def test_with_no_network_cached_models_load_and_others_are_refused_without_waiting(tmp_path):
    write_hub(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        names = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "NO_PROXY": "*"}
        names |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = sys.executable, "-c", LOAD
        run = subprocess.run(command, env=os.environ | names, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("not/cached is not a folder, and could not be fetched") == 4


def test_a_folder_without_weights_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"neither model.safetensors nor pytorch_model.bin. Give"):
        load_text_encoder(str(tmp_path))
