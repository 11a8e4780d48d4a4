"""What frozen weights cost: LoRA on distilgpt2, which is downloaded, beside a plain loop.

Each contender has a process of its own, so that its peak memory is its own. Linux only.
"""

import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

CLIENTS, ROWS, BATCH, LENGTH, ROUNDS = 3, 8, 4, 64, 4


def adapted():
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config).train()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def loop(module, tokens):
    for _ in range(ROUNDS):
        for rows in torch.tensor(tokens).long():
            optimizer = adamw(each for each in module.parameters() if each.requires_grad)
            for batch in rows.split(BATCH):
                optimizer.zero_grad()
                module(input_ids=batch, labels=batch).loss.backward()
                optimizer.step()
    frozen = sum(each.nbytes for each in module.parameters() if not each.requires_grad)
    trainable = sum(each.nbytes for each in module.parameters() if each.requires_grad)
    print(f"Trainable: {trainable:,} bytes. Frozen: {frozen:,} bytes")


def in_covey(module, tokens):
    import covey

    tables = {str(name): {"input_ids": ids, "labels": ids} for name, ids in enumerate(tokens)}
    clients = covey.data.FromTensorSlicesClientData(tables).preprocess(lambda ds: ds.batch(BATCH))
    model = covey.learning.from_torch(module, input_spec=clients.element_type)
    process = covey.learning.build_fed_avg(model, adamw)
    print(re.search("broadcast.* bytes.*", str(covey.explain(process.round)))[0])
    with tempfile.TemporaryDirectory() as folder:
        options = {"checkpoint_every": 1, "directory": folder, "progress": False}
        covey.program.train(process, clients, rounds=ROUNDS, **options)
        for file in sorted(Path(folder).rglob("*.safetensors")):
            print(f"{file.relative_to(folder)}: {file.stat().st_size:,} bytes")


def measure(name):
    module = adapted()
    tokens = np.random.default_rng(0).integers(50_000, size=(CLIENTS, ROWS, LENGTH), dtype=np.int32)
    began = time.perf_counter()
    {"loop": loop, "covey": in_covey}[name](module, tokens)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{name}: {time.perf_counter() - began:.1f} s, with a peak of {peak:,} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for contender in ("loop", "covey"):
            subprocess.run([sys.executable, __file__, contender], check=True)
