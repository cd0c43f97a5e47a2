"""No command prints or saves a password or a signed query. Every case ends before any request."""

import importlib
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from vlfast import recipes
from vlfast.console import run_command
from vlfast.credentials import may_hold_credentials
from vlfast.data.reader import Split
from vlfast.data.remote import download
from vlfast.data.remote.address import Address, locate
from vlfast.errors import InputError
from vlfast.visdial import Ranker

SECRET = "hunter2"
SCHEMES = ["", "//", "://", "http//", "https//", "https:", "https:/", "https/", "https;//", "s3//"]
SCHEMES += [
    "htps://",
    "https:///",
    "https:\\\\",
    "'https://",
    "<https://",
    "https: //",
    "https ://",
]
RESTS = [
    f"user:{SECRET}@127.0.0.1/x",
    f"user:{SECRET}@localhost",
    f"{SECRET}@127.0.0.1:1/x",
    f"127.0.0.1/x?X-Amz-Signature={SECRET}",
    f"localhost?a=1&sig={SECRET}",
    f"127.0.0.1/x%3Fsig%3D{SECRET}",
]
MISTYPED = [scheme + rest for scheme in SCHEMES for rest in RESTS]
MISTYPED += [f"user:a/{SECRET}@localhost/x", f"127.0.0.1/x?{SECRET}", f"/x?sig={SECRET}"]
MISTYPED += [f"{start}127.0.0.1/x&sig={SECRET}" for start in ("", "http//", "https://")]
COMMANDS = [
    "train --recipe visdial_base --data {}",
    "train --recipe visdial_base --data={}",
    "train --recipe visdial_base -- --data {}",
    "train --recipe visdial_base --init {}",
    "train --recipe visdial_base --text-encoder={}",
    "train --recipe visdial_base --dta {}",
    "train --recipe visdial_base --out {}",
    "train --recipe {}",
    "train --config {}",
    "evaluate --checkpoint a --out b --data {}",
    "evaluate --checkpoint a {} --data b --out c",
    "report {} --out a.html",
    "export --checkpoint {} --out a",
    "shard verify {}",
]


@pytest.fixture(autouse=True)
def no_requests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "_filesystem", lambda *_, **__: pytest.fail("a request"))


@pytest.fixture
def fails_unshown(tmp_path, monkeypatch, capsys):
    def check(command, *flags):
        monkeypatch.setattr("sys.argv", [command, *flags])
        before, main = set(tmp_path.iterdir()), importlib.import_module(f"vlfast.{command}").main
        with pytest.raises(SystemExit) as stop:
            run_command(main, local=command not in ("train", "evaluate"))
        said = "".join([*capsys.readouterr(), str(stop.value)])
        assert SECRET not in said and "address" in said, (flags, said)
        assert set(tmp_path.iterdir()) == before

    return check


def test_a_mistyped_address_is_known_as_text_and_as_data():
    for text in MISTYPED:
        assert may_hold_credentials(text), text
        with pytest.raises(InputError) as caught:
            Split(text, "val")
        assert SECRET not in str(caught.value)


def test_a_slip_of_one_character_shows_nothing():
    """Of the scheme, or of the punctuation in front of the host."""
    whole = f"https://user:{SECRET}@127.0.0.1/a/b?signature={SECRET}"
    for place in [*range(len("https://user:")), whole.index("@") + 1]:
        for slip in "", *" /:;.\\?#@x":
            for rest in whole[place:], whole[place + 1 :]:
                text = whole[:place] + slip + rest
                assert may_hold_credentials(text), text
                try:
                    shown = locate(text)
                except InputError as error:
                    shown = error
                assert SECRET not in str(shown), text


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_repeats_it(command, fails_unshown):
    for text in random.Random(command).sample(MISTYPED, 4):
        fails_unshown(*(word.format(text) for word in command.split()))


@pytest.mark.parametrize(
    "key", ["data", "init", "out", "text_encoder", "recipe", "seed", "int", "cache-dir", None]
)
def test_no_key_of_a_config_repeats_it(key, fails_unshown):
    whole = [f"https://{rest}" for rest in RESTS[:2]] * (key != "data")
    for text in whole + random.Random(key or 0).sample(MISTYPED, 3):
        for values in [{key: text}, {key: [text]}, {"table": {key: text}}] if key else [{text: 1}]:
            Path("run.toml").write_text(tomli_w.dumps({"recipe": "visdial_base"} | values))
            fails_unshown("train", "--config", "run.toml")


def test_nor_does_python():
    url = f"https://{RESTS[0]}"
    for call in (
        lambda: replace(recipes.visdial_base(), init=Path(url)),
        lambda: replace(recipes.visdial_base(), text_encoder=url),
        lambda: Ranker.from_checkpoint(url),
    ):
        with pytest.raises(InputError, match="may hold credentials") as caught:
            call()
        assert SECRET not in str(caught.value)
    assert isinstance(replace(recipes.visdial_base(), data=url).data, Address)


def test_paths_and_names_with_such_characters_are_not_addresses(tmp_path):
    names = ["runs/12:30@lr", "runs/lr=1&bs=2", "exp@v2/run", "take#2", "what?", "part-?.tsv"]
    names += ["scores@2x.html", "frcnn@v1.2", "mine.py:recipe", "/home/ann@corp.example/runs/a:b"]
    names += ["~/a:b@c/d", str(tmp_path / "a:b@c/d"), "https://example.org/a", "v1.0/lr=1;bs=2"]
    assert not [name for name in names if may_hold_credentials(name)]
    for name in "a:b@c/d", "why?x=1":
        assert may_hold_credentials(name)
        Path(name).mkdir(parents=True)
        assert locate(name) == Path(name)
    with pytest.raises(InputError, match=re.escape(f"{tmp_path}/ann@corp is not a folder")):
        Split(str(tmp_path / "ann@corp"), "val")
