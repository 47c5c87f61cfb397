"""The server of `transformers` answers several chats at once on the device, as the model does on the CPU."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import transformers as hf

from support.small_decoders import built

PAGED = ["--continuous-batching", "--cb-num-blocks", "64", "--cb-block-size", "16", "--cb-max-batch-tokens", "64"]
CHATS = ["11 12 13", "40 50 60 70 80 90 100", "7"]


@contextlib.contextmanager
def serving(folder, options, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "tileweld", *options]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = {"TILEWELD_BACKEND": "vulkan-direct"} | dict(os.environ) | {"TILEWELD_TORCH": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as server:
        try:
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1/chat/completions"
        finally:
            server.terminate()


@pytest.mark.full
@pytest.mark.parametrize("options", [[], PAGED], ids=["in turn", "batched"])
def test_several_chats_at_once(options, tmp_path):
    vocabulary = {"<pad>": 0, "</s>": 2} | {str(at): at for at in range(211) if at not in (0, 2)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    tokenizer.chat_template = "1 {{ messages[0].content }}"
    model, folder = built("llama"), str(tmp_path / "model")
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)

    def on_cpu(text):
        prompt = tokenizer(f"1 {text}", return_tensors="pt")["input_ids"]
        return tokenizer.decode(
            model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :], skip_special_tokens=True
        )

    def served(text):
        body = {"model": folder, "messages": [{"role": "user", "content": text}], "max_tokens": 6, "temperature": 0}
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    with serving(folder, options, log := tmp_path / "log") as url, ThreadPoolExecutor(len(CHATS)) as clients:
        assert [*clients.map(served, CHATS)] == [*map(on_cpu, CHATS)], log.read_text()
    assert "Tileweld lacks" not in log.read_text()
